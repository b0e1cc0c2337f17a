"""What the SDK reads on the caller's machine: saved images, tars for ADD, a download's stream, a disk's header."""

import asyncio
import contextlib
import io
import json
import os
import struct
import tempfile
from pathlib import Path

from dsec import image_pack
from dsec.building import origins
from dsec.sources import archives, oci
from dsec.sources.names import DockerName
from dsec_schemas import disks, tree
from dsec_schemas.errors import InvalidRequest, NotFound
from tests.fuzz.fuzzing import fuzz, mutate, mutate_json, soup
from tests.fuzz.tars import COMPRESSORS, odd_tar
from tests.imagefs.archives import entry, tar

PLATFORM = oci.Platform("linux", "amd64")
LAYER = tar(entry("f", b"1"))


@contextlib.contextmanager
def on_disk(data):
    with tempfile.NamedTemporaryFile() as file:
        file.write(data)
        file.flush()
        yield file


def saved_image(chance):
    """Both what `docker save` writes and an OCI layout, with a change in some of its documents."""

    def document(value):
        return json.dumps(mutate_json(chance, value) if chance.random() < 0.3 else value).encode()

    def blob(data, media_type):
        files[archives.blob_name(digest := oci.digest_of(data))] = data
        return {"mediaType": media_type, "digest": digest, "size": len(data)}

    files = {}
    layer, settings = blob(LAYER, oci.LAYER), {"Env": ["A=b"], "Cmd": ["sh"], "User": "1", "WorkingDir": "/w"}
    config = blob(document({"os": "linux", "config": settings, "rootfs": {"diff_ids": [layer["digest"]]}}), oci.CONFIG)
    manifest = blob(document({"schemaVersion": 2, "config": config, "layers": [layer]}), oci.MANIFEST)
    manifest |= {"platform": {"architecture": "amd64"}, "annotations": {oci.REF_NAME: "x"}}
    config_name, layer_name = (archives.blob_name(one["digest"]) for one in (config, layer))
    files["index.json"] = document({"manifests": [manifest]})
    files["manifest.json"] = document([{"Config": config_name, "RepoTags": ["x"], "Layers": [layer_name]}])
    archive = tar(*(entry(name, data) for name, data in files.items()))
    return odd_tar(chance)[:-1024] + archive if chance.random() < 0.3 else archive


@fuzz(150)
def test_a_saved_image_opens_or_is_refused(chance):
    async def read(opener, path):
        async with opener(path + chance.choice(["", ":x", ":@0"]), PLATFORM) as image:
            for blob in image.blobs:
                assert sum([len(piece) async for piece in blob.read()]) == blob.size or opener is archives.open_layout

    archive = saved_image(chance)
    if chance.random() < 0.3:
        archive = mutate(chance, chance.choice(COMPRESSORS)(archive))
    with on_disk(archive) as file, contextlib.suppress(InvalidRequest, NotFound):
        asyncio.run(read(chance.choice([archives.open_archive, archives.open_layout]), file.name))


@fuzz(500)
def test_a_tar_for_add_stays_below_its_target_or_is_refused(chance):
    archive = odd_tar(chance)
    if chance.random() < 0.2:
        archive = mutate(chance, chance.choice(COMPRESSORS)(archive))
    with on_disk(archive) as file, contextlib.ExitStack() as stack, contextlib.suppress(InvalidRequest):
        for item in origins.unpacked(file.name, stack) or ():
            assert ".." not in item.member.name.split("/") and not item.member.name.startswith("/")
            if item.member.size < 2**20:  # the cluster refuses a sparse file that is too large
                assert sum(map(len, image_pack.pieces([item]))) % 512 == 0


def stream_of_a_tree(chance, depth=0):
    def header(mode, size=0):
        name = soup(chance, [b"a", b"b", b"a", b"b", b"..", b"/", b"\0"], 2) or b"a"
        return tree.HEADER.pack(mode, 0, 0, chance.choice([0, -(2**63), 2**63 - 1]), size, len(name)) + name

    match chance.choice("dfl" if 0 < depth < 3 else "fl" if depth else "dddf"):
        case "d":
            below = (stream_of_a_tree(chance, depth + 1) for _ in range(chance.randrange(4)))
            return header(0o40755) + b"".join(below) + tree.END
        case "f":
            return header(0o104644, 4) + b"data"
    target = chance.choice([b"..", b"../beside", b"../beside/new", b"", b"\0", b"a"])
    return header(0o120777, len(target)) + target


@fuzz(300)
def test_a_stream_of_a_tree_writes_only_below_its_target(chance):
    stream = stream_of_a_tree(chance)
    with tempfile.TemporaryDirectory() as directory:
        (beside := Path(directory, "beside")).mkdir()
        with contextlib.suppress(OSError):
            stream = mutate(chance, stream) if chance.random() < 0.5 else stream
            tree.unpack(io.BytesIO(stream).read, os.fsencode(f"{directory}/target"))
        assert set(os.listdir(directory)) <= {"beside", "target"} and not os.listdir(beside)
        assert not any(path.lstat().st_mode & 0o7000 for path in Path(directory).rglob("*"))


@fuzz(1000)
def test_a_disk_is_refused_unless_it_is_whole_in_itself(chance):
    head = disks.QCOW2_MAGIC + struct.pack(">IQIIQIIQQ", 3, 0, 0, 16, 2**30, 0, 2, 2**16, 2**17)
    head = mutate(chance, head.ljust(104, b"\0")) + bytes(chance.choice([0, 512, 512]))
    with contextlib.suppress(InvalidRequest):
        disk = disks.examine(head[: disks.HEAD], 2**20)
        assert 0 < disk.size <= disks.MAX_SIZE
        assert disk.format == "raw" or not any(head[8:16] + head[32:36])


@fuzz(1000)
def test_a_docker_name_is_refused_or_reads_as_it_prints(chance):
    words = ["a", "a", "B", "/", "/", ".", ":", "5", "_", "-", "@sha256:" + "0" * 64, "docker.io", "[::1]", "\n", "é"]
    with contextlib.suppress(InvalidRequest):
        name = DockerName.parse(soup(chance, words, 7))
        assert str(DockerName.parse(str(name))) == str(name)
