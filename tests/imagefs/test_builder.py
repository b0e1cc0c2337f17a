import bz2
import gzip
import hashlib
import io
import lzma
import os
import random
import subprocess
import sys
import tarfile

import pytest
import zstandard
from hypothesis import given, settings, strategies as st

from dsec_imagefs.builder import Refused, tree
from tests.imagefs.archives import Built, directory, entry, hardlink, symlink, tar

MOUNT_AND_PACK = """
import subprocess, sys
from pathlib import Path
from dsec_imagefs import kernel
getattr(kernel, sys.argv[1])(Path(sys.argv[2]), Path(sys.argv[3]))
subprocess.run(["tar", "--xattrs", "--xattrs-include=*", "--sort=name", "-C", sys.argv[3], "-cf-", "."], check=True)
"""


def described(archive):
    with tarfile.open(fileobj=io.BytesIO(archive)) as members:
        return {
            os.path.normpath(member.name): (
                (member.type, member.mode, member.uid, member.gid, member.mtime, member.devmajor, member.devminor),
                os.path.normpath(member.linkname),
                {key: value for key, value in member.pax_headers.items() if key.startswith("SCHILY.xattr.")},
                member.isreg() and members.extractfile(member).read(),
            )
            for member in members
            if member.name != "."
        }


@pytest.mark.parametrize("way", ["mount_erofs", "mount_on_loop"])
def test_the_kernel_and_fsck_read_what_the_tar_held(tmp_path, way):
    noise = random.Random(1).randbytes
    sizes = [0, 1, 4095, 4096, 4097, 32768, 32769, 131072, 131073, 700_001]
    archive = tar(
        directory("d", 0o2750, uid=300000, gid=7, xattrs={"user.on-directory": b"1"}),
        *(entry(f"d/{size}", noise(size), mode=0o4755) for size in sizes),
        entry("d/same", type=tarfile.LNKTYPE, linkname="d/4097", mode=0o4755),
        entry("attrs", b"x", xattrs={"user.a": b"\xff\0\n", "user.big": b"v" * 5000, "trusted.t": b""}),
        entry("fine-time", mtime=1_700_000_000.25),
        entry("before-1970", mtime=-5),
        entry("fifo", type=tarfile.FIFOTYPE),
        entry("device", type=tarfile.BLKTYPE, devmajor=259, devminor=70000),
        *(
            entry(f"link{length}", type=tarfile.SYMTYPE, mode=0o777, linkname="t" * length)
            for length in (1, 4032, 4095)
        ),
        entry("caf\u00e9 \udcff\n"),
        directory("many"),
        *(entry(f"many/{'!-0z'[number % 4]}{'n' * (number % 250)}{number}") for number in range(1500)),
    )
    (tmp_path / "image").write_bytes(Built(archive).image)
    (tmp_path / "mount").mkdir()
    assert (tmp_path / "image").stat().st_size % 2**21 == 0
    subprocess.run(["fsck.erofs", "--extract", tmp_path / "image"], check=True)
    command = ["unshare", "--mount", sys.executable, "-c", MOUNT_AND_PACK, way, tmp_path / "image", tmp_path / "mount"]
    assert described(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout) == described(archive)


paths = st.lists(st.sampled_from(["a", "b", "-", "é" * 100]), min_size=1, max_size=3).map("/".join)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(paths, st.none() | st.integers(0, 150_000)), max_size=12))
def test_a_layer_holds_what_unpacking_in_order_would_leave(steps):
    model, entries = {}, []
    for number, (path, size) in enumerate(steps):
        parents = [path.rsplit("/", depth)[0] for depth in range(1, path.count("/") + 1)]
        if any(model.get(parent) is not None for parent in parents):
            continue
        data = None if size is None else random.Random(number).randbytes(size)
        if data is not None:
            model = {name: value for name, value in model.items() if not name.startswith(f"{path}/")}
        model |= {**dict.fromkeys(parents), path: data}
        entries.append(directory(path) if data is None else entry(path, data))
    built = Built(tar(*entries))
    assert {path: None if inode.is_dir else built.read(path) for path, inode in built.inodes.items() if path} == model


@pytest.mark.parametrize("compress", [gzip.compress, zstandard.compress, lzma.compress, bz2.compress])
def test_compression_does_not_change_the_digest(compress):
    archive = tar(entry("f", b"abc" * 100_000))
    in_two_parts = compress(archive[:1000]) + compress(archive[1000:])
    assert Built(in_two_parts).index.digest == Built(archive).index.digest


def test_a_source_digest_is_of_either_form_and_is_checked():
    archive = tar(entry("f", b"abc"))
    packed = gzip.compress(archive)
    for form in (archive, packed):
        assert Built(packed, source=f"sha256:{hashlib.sha256(form).hexdigest()}").read("f") == b"abc"
    with pytest.raises(Refused, match="its digest is"):
        Built(packed, source="sha256:" + "0" * 64)
    unpadded = archive[:515]
    assert Built(unpadded, source=f"sha256:{hashlib.sha256(unpadded).hexdigest()}").read("f") == b"abc"


def test_whiteouts_become_what_overlayfs_reads():
    entries = [entry("d/.wh..wh..opq"), directory("d", 0o700), entry(".wh.gone"), entry(".wh.new"), entry("new/f")]
    inodes = Built(tar(*entries, entry("kept", b"1"), entry(".wh.kept"))).inodes
    assert set(inodes) == {"", "d", "gone", "new", "new/f", "kept"}
    assert inodes["d"].is_opaque and inodes["new"].is_opaque and inodes["gone"].is_whiteout
    assert (inodes["d"].mode & 0o777, inodes["kept"].size) == (0o700, 1)
    assert ".wh.gone" in Built(tar(*entries), whiteouts=False).inodes


def test_a_tar_cannot_steer_overlayfs():
    xattrs = {
        "trusted.overlay.redirect": b"/etc",
        "trusted.overlay.opaque": b"y",
        "user.overlay.x": b"",
        "user.k": b"v",
    }
    assert Built(tar(directory("d", xattrs=xattrs))).inodes["d"].xattrs == {b"user.k": b"v"}


def test_links_and_absolute_names_stay_inside_the_layer():
    built = Built(tar(symlink("up", "../../.."), entry("up/a", b"1"), symlink("abs", "/x"), entry("/abs/b", b"2")))
    assert (built.read("a"), built.read("x/b")) == (b"1", b"2")


def test_a_tars_own_root_does_not_restate_at():
    archive = tar(directory("./", 0o700, uid=1000), entry("./f", b"1"))
    assert Built(archive, at="/tmp").inodes["tmp"].is_implied
    owned, root = Built(archive, at="/tmp", owner=(5, 6)).inodes["tmp"], Built(archive).inodes[""]
    assert [(inode.mode & 0o7777, inode.uid) for inode in (owned, root)] == [(0o755, 5), (0o700, 1000)]


@pytest.mark.parametrize(
    "heavy",
    [
        lambda name: entry(name * 250),
        lambda name: symlink(name, "t" * 249),
        lambda name: entry(name, xattrs={"user.a": b"v" * 243}),
    ],
    ids=["names", "targets", "xattrs"],
)
def test_metadata_is_limited_in_all(monkeypatch, heavy):
    monkeypatch.setattr(tree, "MAX_METADATA", 1000)
    assert len(Built(tar(*map(heavy, "abcd"))).inodes) == 5
    with pytest.raises(Refused, match="names, link targets and xattrs"):
        Built(tar(*map(heavy, "abcde")))


def test_large_owner_ids_are_remapped_and_reported():
    built = Built(tar(entry("a", uid=524286), entry("b", uid=524287, gid=4_000_000_000)))
    assert built.inodes["a"].uid == 524286
    assert max(built.inodes["b"].uid, built.inodes["b"].gid) <= 524286
    assert f"524287 is now {built.inodes['b'].uid}" in built.report.notes[0]


def test_a_sparse_file_is_filled_in_and_counts_at_its_full_size(tmp_path):
    with open(tmp_path / "sparse", "wb") as file:
        file.seek(3_000_000)
        file.write(b"end")
    for form in ("gnu", "posix"):
        archive = subprocess.check_output(["tar", "-S", f"--format={form}", "-C", tmp_path, "-cf-", "sparse"])
        assert Built(archive).read("sparse") == bytes(3_000_000) + b"end"
        with pytest.raises(Refused, match="DSEC_MAX_LAYER_SIZE"):
            Built(archive, max_size=1_000_000)


GOOD = tar(entry("a", b"x" * 2000), entry("b", b"y"))
BAD = {
    "dots": (tar(entry("../x")), r"'\.\.'"),
    "link to nothing": (tar(hardlink("h", "/etc/passwd")), "no earlier file"),
    "link to a directory": (tar(directory("d"), hardlink("h", "d")), "no earlier file"),
    "under a file": (tar(entry("f"), entry("f/x")), "not a directory"),
    "link loop": (tar(symlink("l", "l"), entry("l/x")), "not a directory"),
    "long name": (tar(entry("n" * 256)), "longer than 255"),
    "long path": (tar(entry("n/" * 2100 + "f")), "longer than 4095"),
    "huge header": (tar(entry("f", xattrs={"user.a": b"v" * 2**21})), "header"),
    "bomb after the end": (gzip.compress(GOOD + bytes(2**23)), "limit"),
    "empty": (b"", "ends early"),
    "text": (b"not a tar\n" * 100, "header"),
    "cut in a file": (GOOD[:1000], "ends early"),
    "cut between files": (GOOD[:2560], "ends early"),
    "damaged second header": (GOOD[:2560] + b"?" + GOOD[2561:], "checksum"),
    "cut gzip": (gzip.compress(GOOD)[:-4], "ended before"),
}


@pytest.mark.parametrize(("archive", "cause"), BAD.values(), ids=BAD)
def test_a_bad_tar_is_refused_with_its_cause(archive, cause):
    with pytest.raises(Refused, match=cause):
        Built(archive, max_size=2**22)


def test_chunks_follow_files():
    noise = random.Random(2)
    files = [entry(f"f{number}", noise.randbytes(noise.choice([900, 5000, 20000, 300000]))) for number in range(200)]
    before = {chunk.id for chunk in Built(tar(*files)).data}
    after = {chunk.id for chunk in Built(tar(entry("first", b"new"), *files[:90], *files[91:])).data}
    assert len(before) > 150 and len(after - before) <= 4


def test_the_builder_gives_up_every_right(tmp_path):
    script = """
import os, socket, sys
from dsec_imagefs.builder.__main__ import confine
confine(sys.argv[1])
for attempt in (lambda: open("/made", "w"), socket.socket, lambda: os.setuid(0)):
    try:
        attempt()
    except OSError:
        print("refused", os.getresuid(), os.path.exists("/etc"))
"""
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)
    assert printed == "refused (65533, 65533, 65533) False\n" * 3
