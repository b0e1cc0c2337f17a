"""docker-py. It copies only tar archives: a small one is fastest in memory, and a large one through `tar`."""

import functools
import io
import subprocess
import tarfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness.report import BASELINE
from benchmarks.interfaces import HOME, SMALL, Interface
from benchmarks.systems import expect
from benchmarks.systems.engine import IMAGE, Container, Docker

BLOCK = 1 << 20


@dataclass
class DockerPy(Interface):
    docker: Docker
    name: str = BASELINE
    lacks: tuple[str, ...] = ()

    def create(self, image: str | None = None) -> str:
        return self.docker.create(image or IMAGE).id

    def ids(self) -> list[str]:
        return [container["Id"] for container in self.docker.api.containers()]

    def pause(self, sandbox: str) -> None:
        self.docker.api.pause(sandbox)

    def resume(self, sandbox: str) -> None:
        self.docker.api.unpause(sandbox)

    def stop(self, sandbox: str) -> None:
        Container(self.docker.api, sandbox).stop()

    def run(self, sandbox: str, command: str) -> bytes:
        return Container(self.docker.api, sandbox).run(command)

    def put(self, sandbox: str, source: Path) -> None:
        if source.name.startswith(SMALL):
            with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
                archive.add(source, source.name)
            self.docker.api.put_archive(sandbox, HOME, data.getvalue())
            return
        with subprocess.Popen(["tar", "-b128", "-c", source.name], cwd=source.parent, stdout=subprocess.PIPE) as tar:
            assert tar.stdout
            self.docker.api.put_archive(sandbox, HOME, iter(functools.partial(tar.stdout.read, BLOCK), b""))
        expect(tar.returncode, 0)

    def get(self, sandbox: str, target: Path) -> None:
        blocks = self.docker.api.get_archive(sandbox, f"{HOME}/{target.name}")[0]
        if target.name.startswith(SMALL):
            with tarfile.open(fileobj=io.BytesIO(b"".join(blocks))) as archive:
                archive.extractall(target.parent)
            return
        with subprocess.Popen(["tar", "-b128", "-Bx"], cwd=target.parent, stdin=subprocess.PIPE) as tar:
            assert tar.stdin
            tar.stdin.writelines(blocks)
        expect(tar.returncode, 0)

    def diff(self, sandbox: str) -> list[str]:
        return [change["Path"] for change in self.docker.api.diff(sandbox)]

    def snapshot(self, sandbox: str, name: str) -> str:
        return str(self.docker.api.commit(sandbox, name)["Id"])
