"""Docker, through docker-py's low-level client, which makes the fewest requests. It is given no limits to set."""

import io
import os
import posixpath
import subprocess
import tarfile
from dataclasses import dataclass, field
from typing import Any

from benchmarks.harness.report import BASELINE
from benchmarks.systems import expect

IMAGE = "dsec-python"


@dataclass
class Container:
    api: Any
    id: str

    def run(self, command: str) -> bytes:
        call = self.api.exec_create(self.id, ["bash", "-c", command])
        output: bytes = self.api.exec_start(call)
        expect(self.api.exec_inspect(call)["ExitCode"], 0)
        return output

    def stream(self, command: str) -> int:
        call = self.api.exec_create(self.id, ["bash", "-c", command])
        return sum(map(len, self.api.exec_start(call, stream=True)))

    def write(self, path: str, data: bytes) -> None:
        entry = tarfile.TarInfo(posixpath.basename(path))
        entry.size = len(data)
        self.api.put_archive(self.id, posixpath.dirname(path), entry.tobuf() + data + bytes(1024 + -len(data) % 512))

    def read(self, path: str) -> bytes:
        with tarfile.open(fileobj=io.BytesIO(b"".join(self.api.get_archive(self.id, path)[0]))) as archive:
            file = archive.extractfile(posixpath.basename(path))
            assert file
            return file.read()

    def stop(self) -> None:
        self.api.remove_container(self.id, force=True)


@dataclass
class Docker:
    api: Any
    networking: bool = True
    """True is `--network none`: loopback and an /etc/hosts, as in dsec. False is faster, and has no /etc/hosts."""
    url: str = field(default="unix:///nonexistent", kw_only=True)

    @property
    def name(self) -> str:
        return BASELINE if self.networking else f"{BASELINE}, NetworkDisabled"

    def cli(self, *arguments: str) -> bytes:
        """With no settings but the daemon's address."""
        env = {"PATH": os.environ["PATH"], "DOCKER_HOST": self.url, "DOCKER_CONFIG": "/nonexistent"}
        return subprocess.check_output(["docker", *arguments], env=env, stdin=subprocess.DEVNULL)

    def create(self, image: str = IMAGE) -> Container:
        created = self.api.create_container(
            image,
            ["sleep", "infinity"],
            network_disabled=not self.networking,
            host_config=self.api.create_host_config(network_mode="none"),
        )
        self.api.start(created["Id"])
        return Container(self.api, created["Id"])
