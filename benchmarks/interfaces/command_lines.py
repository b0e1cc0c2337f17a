"""`dsec` and `docker`. Each call is a whole process, from its start to its exit."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness.report import COMMAND_LINE_BASELINE
from benchmarks.interfaces import HOME, Interface
from benchmarks.systems.engine import IMAGE
from benchmarks.systems.sdk import COMMAND_LINE


@dataclass
class DsecCli(Interface):
    call: Callable[..., bytes]
    name: str = COMMAND_LINE
    lacks: tuple[str, ...] = ()

    def create(self, image: str | None = None) -> str:
        return self.call("create", image or "python").decode().strip()

    def ids(self) -> list[str]:
        return self.call("ps", "-q").decode().split()

    def pause(self, sandbox: str) -> None:
        self.call("pause", sandbox)

    def resume(self, sandbox: str) -> None:
        self.call("resume", sandbox)

    def stop(self, sandbox: str) -> None:
        self.call("stop", sandbox)

    def run(self, sandbox: str, command: str) -> bytes:
        return self.call("exec", sandbox, "bash", "-c", command)

    def put(self, sandbox: str, source: Path) -> None:
        self.call("cp", str(source), f"{sandbox}:{HOME}/{source.name}")

    def get(self, sandbox: str, target: Path) -> None:
        self.call("cp", f"{sandbox}:{HOME}/{target.name}", str(target))

    def diff(self, sandbox: str) -> list[str]:
        return [line[2:] for line in self.call("diff", sandbox).decode().splitlines()]

    def snapshot(self, sandbox: str, name: str) -> str:
        self.call("snapshot", sandbox, name)
        return name


@dataclass
class DockerCli(DsecCli):
    """`exec`, `cp`, `diff` and `pause` are written alike."""

    name: str = COMMAND_LINE_BASELINE

    def create(self, image: str | None = None) -> str:
        return self.call("run", "--detach", "--network", "none", image or IMAGE, "sleep", "infinity").decode().strip()

    def ids(self) -> list[str]:
        return self.call("ps", "-q", "--no-trunc").decode().split()

    def resume(self, sandbox: str) -> None:
        self.call("unpause", sandbox)

    def stop(self, sandbox: str) -> None:
        self.call("rm", "--force", sandbox)

    def snapshot(self, sandbox: str, name: str) -> str:
        self.call("commit", sandbox, name)
        return name
