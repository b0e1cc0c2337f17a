"""Small Docker images, written by hand, in each of the forms that Docker and its kin keep them."""

import functools
import gzip
import json
import os
import platform
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.harness.registry import Pusher, describe
from tests.imagefs.archives import directory, entry, symlink, tar

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
OCI = "application/vnd.oci.image"


@functools.cache
def busybox():
    """A base with no bash and no Python, where /bin is a link as in Debian."""
    program = shutil.which("busybox")
    names = set(subprocess.check_output([program, "--list"], text=True).split()) - {"busybox"}
    return tar(
        *(directory(name) for name in ("etc", "root", "usr", "usr/bin")),
        directory("tmp", 0o1777),
        symlink("bin", "usr/bin"),
        entry("etc/passwd", b"root:x:0:0::/root:/bin/sh\napp:x:1000:2000::/home/app:/bin/sh\n"),
        entry("etc/group", b"root:x:0:\nstaff:x:50:\n"),
        entry("usr/bin/busybox", Path(program).read_bytes(), mode=0o755),
        *(symlink(f"usr/bin/{name}", "busybox") for name in sorted(names)),
    )


def fresh(name="fresh", size=16):
    """A layer that no cluster has seen."""
    return tar(entry(name, os.urandom(size // 2).hex().encode()))


def digest(data):
    return describe("", data)["digest"]


@functools.lru_cache(8)
def packed(layer):
    return gzip.compress(layer, 1, mtime=0)


@dataclass
class Sample:
    layers: list
    settings: dict = field(default_factory=dict)
    architecture: str = ARCHITECTURE

    @property
    def config(self):
        rootfs = {"type": "layers", "diff_ids": [digest(layer) for layer in self.layers]}
        return {"os": "linux", "architecture": self.architecture, "config": self.settings, "rootfs": rootfs}

    def push(self, address, repository, tag="latest"):
        return Pusher(address, repository).image(tag, self.config, [packed(layer) for layer in self.layers])

    def saved(self, name):
        """Its entries in an archive, as Docker 20 writes them, and its part of the manifest."""
        files, first = [], {}
        paths = [f"{name}{number}/layer.tar" for number in range(len(self.layers))]
        for path, layer in zip(paths, self.layers, strict=True):
            earlier = first.setdefault(layer, path)
            files.append(entry(path, layer) if earlier == path else symlink(path, f"../{earlier}"))
        files.append(entry(f"{name}.json", json.dumps(self.config).encode()))
        return files, {"Config": f"{name}.json", "RepoTags": [f"{name}:v1"], "Layers": paths}

    def layout(self, root, compress=packed):
        def add(media_type, data):
            descriptor = describe(f"{OCI}.{media_type}", data)
            (root / "blobs" / descriptor["digest"].replace(":", "/")).write_bytes(data)
            return descriptor

        (root / "blobs/sha256").mkdir(parents=True, exist_ok=True)
        config = add("config.v1+json", json.dumps(self.config).encode())
        layers = [add("layer.v1.tar+gzip", compress(layer)) for layer in self.layers]
        top = add("manifest.v1+json", json.dumps({"schemaVersion": 2, "config": config, "layers": layers}).encode())
        top["annotations"] = {"org.opencontainers.image.ref.name": "v1"}
        (root / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [top]}))
        return f"oci:{root}"


def archive(**samples):
    parts = [sample.saved(name) for name, sample in samples.items()]
    manifest = entry("manifest.json", json.dumps([listed for _, listed in parts]).encode())
    return tar(*(file for files, _ in parts for file in files), manifest)


def output(client, image, command, **options):
    with client.create(image, **options) as sandbox:
        result = sandbox.run(command)
    assert result.ok, result
    return result.stdout
