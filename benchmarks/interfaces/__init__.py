"""Each way to drive dsec and Docker, with the same features behind one protocol. A sandbox is named by its id."""

from collections.abc import Collection
from pathlib import Path
from typing import Protocol

HOME = "/root"
"""Where copies go, in the sandbox."""
SMALL, LARGE = "small", "large"
"""The name of what is copied starts with one of these."""


class Interface(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def lacks(self) -> Collection[str]:
        """Those of `tree`, `diff` and `snapshot` that it has no call for."""

    def create(self, image: str | None = None) -> str: ...

    def ids(self) -> list[str]: ...

    def pause(self, sandbox: str) -> None: ...

    def resume(self, sandbox: str) -> None: ...

    def stop(self, sandbox: str) -> None: ...

    def run(self, sandbox: str, command: str) -> bytes:
        """Run a command in bash and return its output. Raises unless it exits with 0."""

    def put(self, sandbox: str, source: Path) -> None:
        """Copy a file or a tree into `HOME`."""

    def get(self, sandbox: str, target: Path) -> None:
        """Copy what has the same name in `HOME`."""

    def diff(self, sandbox: str) -> list[str]:
        """The paths that have changed."""
        raise LookupError(f"{self.name} has no diff")

    def snapshot(self, sandbox: str, name: str) -> str:
        """Returns what `create` takes."""
        raise LookupError(f"{self.name} has no snapshot")
