"""The systems under test, behind one small interface. Each runs the same `python` image with no network."""

from typing import Protocol

COMMAND, OUTPUT = "echo ok", b"ok\n"


class Runner(Protocol):
    def run(self, command: str) -> bytes:
        """Run a command in bash and return its output. Raises unless it exits with 0."""

    def stop(self) -> None: ...


class Box(Runner, Protocol):
    def stream(self, command: str) -> int:
        """Read a command's output as it comes, and return its size."""

    def write(self, path: str, data: bytes) -> None: ...

    def read(self, path: str) -> bytes: ...


class System(Protocol):
    @property
    def name(self) -> str: ...

    def create(self) -> Box: ...


def expect(found: object, wanted: object = OUTPUT) -> None:
    """A fast wrong answer is no result."""
    if found != wanted:
        raise RuntimeError(f"expected {wanted!r:.200}, got {found!r:.200}")


def cycle(system: System) -> None:
    box = system.create()
    try:
        expect(box.run(COMMAND))
    finally:
        box.stop()
