"""`docker-archive:`, `oci:` and `docker-daemon:`, and the way back to Docker."""

import gzip
import json
import lzma
import os
import random
import subprocess

import pytest
import zstandard

import dsec
from dsec.sources import bundles
from tests.imagefs.archives import directory, entry, hardlink, symlink, tar
from tests.images.samples import Sample, archive, busybox, digest, fresh, output, packed

PROBE = "echo $K $(id -u) $PWD; stat -c '%u %a %h' /b; ls -A /d; ls /gone 2>/dev/null; stat -c %a /tmp"
PROBED = "v 1234 /w\n3000 4755 2\nnew\n1777\n"


def varied():
    first = tar(
        entry("a", b"x", uid=3000, mode=0o4755), hardlink("b", "a"), directory("d"), entry("d/old"), entry("gone")
    )
    second = tar(directory("d"), entry("d/.wh..wh..opq"), entry("d/new"), entry(".wh.gone"))
    settings = {"Env": ["K=v"], "User": "1234", "WorkingDir": "/w", "Entrypoint": ["sh", "-c"], "Cmd": [PROBE]}
    return Sample([busybox(), first, repeated := fresh(), second, repeated], settings)


def test_every_form_gives_the_same_image(cluster, client, tmp_path, name):
    sample = varied()
    (tmp_path / "a:b.tar").write_bytes(saved := archive(app=sample))
    image = client.images.add(f"docker-archive:{tmp_path}/a:b.tar", name)
    assert output(client, name, PROBE) == PROBED
    (tmp_path / "a.tgz").write_bytes(gzip.compress(saved, 1))
    (tmp_path / "a.txz").write_bytes(lzma.compress(saved, preset=0))
    layout = sample.layout(tmp_path / "layout")
    subprocess.run(["tar", "-C", tmp_path / "layout", "-cf", tmp_path / "oci.tar", "."], check=True)
    sources = [f"docker-archive:{tmp_path}/{rest}" for rest in ("a.tgz", "a.txz:app:v1", "a:b.tar:@0")]
    for source in [*sources, layout, f"{layout}:v1", f"oci:{tmp_path}/oci.tar"]:
        assert client.images.add(source, name).digest == image.digest
    piped = cluster.cli("image", "add", "docker-archive:/dev/stdin", name, input=saved, text=False, check=True)
    assert image.digest.encode() in piped.stdout


def test_layers_may_be_zstd_and_archives_compressed(client, tmp_path, name):
    client.images.add(Sample([busybox(), layer := fresh()]).layout(tmp_path / "layout", zstandard.compress), name)
    assert output(client, name, "cat /fresh").encode() in layer
    (tmp_path / "a.tgz").write_bytes(gzip.compress(archive(app=Sample([busybox(), layer := fresh()])), 1))
    client.images.add(f"docker-archive:{tmp_path}/a.tgz", name)
    assert output(client, name, "cat /fresh").encode() in layer


def test_one_of_several_images_is_named(client, tmp_path, name):
    (path := tmp_path / "two.tar").write_bytes(archive(a=Sample([], {"User": "1"}), b=Sample([], {"User": "2"})))
    assert client.images.add(f"docker-archive:{path}:docker.io/library/b:v1", name).config.user == "2"
    with pytest.raises(dsec.InvalidRequest, match=r"name one of its images.*: a:v1, b:v1"):
        client.images.add(f"docker-archive:{path}", name)
    with pytest.raises(dsec.NotFound, match="only a:v1, b:v1"):
        client.images.add(f"docker-archive:{path}:c", name)


def test_names_in_an_archive_never_reach_the_hosts_files(client, tmp_path, name):
    (outside := tmp_path / "outside.tar").write_bytes(layer := fresh())
    config = entry("c.json", json.dumps(Sample([layer]).config).encode())
    for path in (str(outside), "../outside.tar", "link", "loop"):
        manifest = entry("manifest.json", json.dumps([{"Config": "c.json", "Layers": [path]}]).encode())
        others = symlink("link", str(outside)), symlink("loop", "loop"), entry(f"{tmp_path}/written")
        (tmp_path / "a.tar").write_bytes(tar(config, manifest, *others))
        with pytest.raises(dsec.InvalidRequest, match="the archive has no file"):
            client.images.add(f"docker-archive:{tmp_path}/a.tar", name)
    assert not (tmp_path / "written").exists()


def test_a_bad_layout_is_refused(client, tmp_path, name):
    source = Sample([layer := fresh()]).layout(tmp_path)
    (blob := tmp_path / "blobs" / digest(packed(layer)).replace(":", "/")).unlink()
    with pytest.raises(dsec.NotFound, match=blob.name):
        client.images.add(source, name)
    os.mkfifo(blob)
    with pytest.raises(dsec.InvalidRequest, match="not a regular file"):
        client.images.add(source, name)
    (tmp_path / "index.json").write_text(json.dumps({"manifests": [{"digest": "sha256:../../x", "size": 1}]}))
    with pytest.raises(dsec.InvalidRequest, match=r"index\.json is malformed"):
        client.images.add(source, name)
    with pytest.raises(dsec.InvalidRequest, match=r"holds '\.\.'"):
        client.images.add(Sample([tar(entry("../up"))]).layout(tmp_path), name)


def test_a_compressed_archive_cannot_fill_the_disk(client, tmp_path, name, monkeypatch):
    monkeypatch.setattr(bundles, "GIB", 0)
    (tmp_path / "a.tgz").write_bytes(gzip.compress(bytes(2**24)))
    with pytest.raises(dsec.InvalidRequest, match="scratch space"):
        client.images.add(f"docker-archive:{tmp_path}/a.tgz", name)


def test_a_mangled_archive_gives_the_image_or_a_typed_error(client, tmp_path, name):
    whole, chance = archive(app=Sample([tar(entry("a"))], {"Env": ["K=v"]})), random.Random(0)
    places = [place for place, byte in enumerate(whole) if byte]
    outcomes = set()
    for _ in range(150):
        data = bytearray(whole[: chance.choice([len(whole), chance.choice(places)])])
        for place in chance.sample(places, chance.randint(0, 2)):
            data[place : place + 1] = chance.randbytes(1)
        (tmp_path / "a.tar").write_bytes(
            gzip.compress(data)[: chance.choice([None, 200])] if chance.random() < 0.2 else data
        )
        try:
            outcomes.add(len(client.images.add(f"docker-archive:{tmp_path}/a.tar", name).layers))
        except (dsec.InvalidRequest, dsec.NotFound):
            outcomes.add("refused")
    assert outcomes == {1, "refused"}


def test_to_docker_and_back(cluster, client, engine, tmp_path, name):
    image = client.images.add(varied().layout(tmp_path / "layout"), f"{name}:v1")
    client.images.export(image.name, "docker-daemon:")
    assert engine.containers.run(f"{name}:v1", network_mode="none", remove=True).decode() == PROBED
    back = client.images.add(f"docker-daemon:{name}:v1", f"{name}:back")
    assert back.config == image.config and output(client, back.name, PROBE) == PROBED
    cluster.cli("image", "export", image.name, f"docker-archive:{tmp_path}/out.tar:other:v2", check=True)
    assert "other:v2" in engine.images.load((tmp_path / "out.tar").read_bytes())[0].tags
    (tmp_path / "piped.tar").write_bytes(cluster.cli("image", "export", image.name, "-", text=False).stdout)
    for source in (f"docker-archive:{tmp_path}/piped.tar", f"oci:{tmp_path}/out.tar"):
        assert client.images.add(source, name).digest == back.digest


def test_an_image_that_docker_made(client, engine, tmp_path, name):
    engine.images.load(archive(**{name: Sample([busybox(), tar(entry("d/old"), entry("gone"))])}))
    script = "rm -r /gone /d; mkdir /d; echo hi > /d/new; ln /d/new /d/same"
    container = engine.containers.run(f"{name}:v1", ["sh", "-c", script], network_mode="none", detach=True)
    assert container.wait()["StatusCode"] == 0
    container.commit(name, "v2", changes="ENV K=v")
    container.remove()
    image = client.images.add(f"docker-daemon:{name}:v2")
    assert output(client, image.name, "echo $K; ls /d; stat -c %h /d/new; test ! -e /gone") == "v\nnew\nsame\n2\n"
    with pytest.raises(dsec.NotFound, match="Docker says"):
        client.images.add(f"docker-daemon:{name}:absent")


def test_bad_arguments(client, add, tmp_path, monkeypatch):
    image = add()
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    for kind, cause, call in [
        (dsec.InfrastructureError, "no Docker daemon", lambda: client.images.add("docker-daemon:a")),
        (dsec.NotFound, "absent.tar", lambda: client.images.add(f"docker-archive:{tmp_path}/absent.tar")),
        (dsec.InvalidRequest, "path is missing", lambda: client.images.add("oci:")),
        (dsec.InvalidRequest, "whole image", lambda: client.images.add("oci:a", at="/x")),
        (dsec.InvalidRequest, "needs a name", lambda: client.images.add(tmp_path)),
        (dsec.InvalidRequest, "no source", lambda: client.images.add_many(["ubuntu"])),
        (dsec.InvalidRequest, "both be named", lambda: client.images.add_many([("oci:a", "n"), ("oci:b", "n:latest")])),
        (dsec.InvalidRequest, "export to a file", lambda: client.images.export(image, "docker://127.0.0.1:1/a")),
        (dsec.InvalidRequest, "is a directory", lambda: client.images.export(image, tmp_path)),
        (dsec.NotFound, "no image", lambda: client.images.export("absent", tmp_path / "a.tar")),
    ]:
        with pytest.raises(kind, match=cause):
            call()
