import os
import random
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import dsec
from tests import host


@pytest.mark.parametrize("size", [0, 1, 8 << 20])
def test_write_and_read(sb, size):
    data = (bytes(range(256)) * (size // 256 + 1))[:size]
    sb.files.write("/new/dir/f", data)
    assert sb.files.read("/new/dir/f") == data
    assert sb.files.stat("/new/dir/f").size == size


def test_a_gibibyte_both_ways_in_flat_memory(create, cluster, tmp_path):
    sb = create(memory="128MiB")
    with open(tmp_path / "big", "wb") as file:
        for number in range(1024):  # sparse, with a mark in each mebibyte
            file.seek(number << 20)
            file.write(random.Random(number).randbytes(64))
        file.truncate(1 << 30)
    code = f"""
import dsec
files = dsec.Client().attach({sb.id!r}).files
files.upload("big", "/big")
files.download("/big", "back")
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    before = host.resident(cluster)
    done = subprocess.run(
        [sys.executable, "-c", code], env=cluster.env, cwd=tmp_path, stdout=subprocess.PIPE, check=True
    )
    assert int(done.stdout) < 150_000
    assert host.resident(cluster) - before < 64 << 20
    assert subprocess.run(["cmp", "big", "back"], cwd=tmp_path).returncode == 0
    (tmp_path / "back").unlink()


def test_a_tree_keeps_links_modes_and_times(sb, tmp_path):
    (tmp_path / "in/d/empty").mkdir(parents=True)
    (tmp_path / "in/d/x").write_text("#!/bin/sh\necho ran")
    (tmp_path / "in/d/x").chmod(0o755)
    os.utime(tmp_path / "in/d/x", (1000, 1000))
    (tmp_path / "in/l").symlink_to("d")
    (tmp_path / os.fsdecode(b"in/odd \n\xff")).write_text("odd")
    for _ in range(2):
        sb.files.upload(tmp_path / "in", "/t")
        sb.files.download("/t", tmp_path / "out")
    assert sb.run("readlink /t/l; stat -c '%a %U %Y' /t/d/x; /t/l/x").stdout == "d\n755 root 1000\nran\n"
    assert os.readlink(tmp_path / "out/l") == "d"
    assert stat.S_IMODE((tmp_path / "out/d/x").stat().st_mode) == 0o755
    assert subprocess.run(["diff", "-r", "in", "out"], cwd=tmp_path).returncode == 0


def test_a_file_aimed_at_a_directory_goes_inside(sb, tmp_path):
    (tmp_path / "a").write_text("A")
    sb.files.upload(tmp_path / "a", "/tmp")
    sb.files.upload(tmp_path / "a", "/tmp/b")
    sb.files.download("/tmp/b", tmp_path)
    assert (sb.files.read("/tmp/a"), (tmp_path / "b").read_text()) == (b"A", "A")


def test_a_download_stays_inside_its_target(sb, tmp_path):
    outside, target = tmp_path / "outside", tmp_path / "target"
    outside.mkdir()
    (outside / "f").write_text("mine")
    sb.run(f"mkdir /t; ln -s {outside} /t/d; ln -s {outside}/f /t/f")
    sb.files.download("/t", target)
    sb.run("rm /t/d /t/f; mkdir /t/d; echo theirs | tee /t/d/f /t/f; chmod 6777 /t/f; mkfifo /t/pipe")
    sb.files.download("/t", target)
    assert [(path.name, path.read_text()) for path in outside.iterdir()] == [("f", "mine")]
    assert (target / "d/f").read_text() == "theirs\n"
    assert not (target / "f").stat().st_mode & stat.S_ISUID


def test_paths_resolve_inside_the_sandbox(sb, tmp_path):
    (tmp_path / "secret").write_text("host")
    sb.run(f"ln -s {tmp_path}/secret /abs; ln -s ../../../../../../..{tmp_path}/secret /rel")
    for path in ("/abs", "/rel", f"/../../..{tmp_path}/secret"):
        with pytest.raises(dsec.NotFound):
            sb.files.read(path)
    sb.files.write(tmp_path / "secret", "inside")
    assert (sb.files.read("/abs"), (tmp_path / "secret").read_text()) == (b"inside", "host")


def test_list_stat_rename_remove(create):
    sb = create(cwd="/w", user="nobody")
    sb.files.write("d/é", "text", mode=0o640)
    sb.files.mkdir("d/sub/deep")
    sb.run("ln -s é d/link")
    assert [(entry.name, entry.type) for entry in sb.files.list("d")] == [
        ("link", "symlink"),
        ("sub", "directory"),
        ("é", "file"),
    ]
    entry = sb.files.stat("/w/d/é")
    assert (entry.size, entry.mode, entry.uid) == (4, 0o640, 65534)
    sb.files.rename("d/é", "e/f")
    assert sb.files.read_text("e/f") == "text"
    with pytest.raises(dsec.InvalidRequest, match="not empty"):
        sb.files.remove("d")
    sb.files.remove("d", recursive=True)
    assert [entry.name for entry in sb.files.list()] == ["e"]
    with pytest.raises(dsec.PermissionDenied, match="/etc/shadow"):
        sb.files.read("/etc/shadow")
    assert sb.files.read("/etc/shadow", user="root")


def test_a_long_listing(sb):
    sb.run("mkdir /d; cd /d; seq -f '%060g' 30000 | xargs touch")
    assert len(sb.files.list("/d")) == 30_000


def test_errors_name_the_path(sb, tmp_path):
    sb.run("mkfifo /pipe; truncate -s 3G /sparse")
    with pytest.raises(FileNotFoundError, match="/nope"):
        sb.files.read("/nope")
    with pytest.raises(dsec.NotFound, match="/nope"):
        sb.files.download("/nope", tmp_path / "never")
    with pytest.raises(dsec.NotFound, match="absent"):
        sb.files.upload(tmp_path / "absent", "/x")
    for path in ("/etc", "/pipe", "/dev/zero"):
        with pytest.raises(dsec.InvalidRequest, match=path):
            sb.files.read(path)
    with pytest.raises(dsec.InvalidRequest, match="/etc"):
        sb.files.write("/etc", bytes(8 << 20))
    with pytest.raises(dsec.QuotaExceeded, match="max_size"):
        sb.files.download("/sparse", tmp_path / "never", max_size=1 << 20)
    with pytest.raises(dsec.InvalidRequest, match="NUL"):
        sb.files.read("/a\0b")
    assert not list(tmp_path.iterdir())


def test_many_calls_at_once(create):
    sb = create(memory="64MiB")
    with ThreadPoolExecutor(100) as pool:
        list(pool.map(lambda n: sb.files.write(f"/d/{n}", str(n)), range(300)))
        assert list(pool.map(lambda n: int(sb.files.read(f"/d/{n}")), range(300))) == list(range(300))


def test_uploads_and_downloads_at_once(sb, tmp_path):
    (tmp_path / "f").write_bytes(bytes(1_500_000))
    sb.files.upload(tmp_path / "f", "/f")
    with ThreadPoolExecutor(60) as pool:
        work = [pool.submit(sb.files.upload, tmp_path / "f", f"/up{n}") for n in range(20)]
        work += [pool.submit(sb.files.download, "/f", tmp_path / f"down{n}") for n in range(40)]
    assert [item.exception() for item in work] == [None] * 60
