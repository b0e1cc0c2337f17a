"""The sync SDK and the async one."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import uvloop

from benchmarks.interfaces import HOME, Interface
from benchmarks.systems import expect
from benchmarks.systems.sdk import ASYNC, Dsec


@dataclass
class Sdk(Interface):
    client: Any
    finish: Callable[[Any], Any] = lambda result: result
    """Turns what a method returns into its result."""
    name: str = "dsec"
    lacks: tuple[str, ...] = ()
    _handles: dict[str, Any] = field(default_factory=dict)

    def create(self, image: str | None = None) -> str:
        handle = self.finish(self.client.create(image or "python"))
        self._handles[handle.id] = handle
        return str(handle.id)

    def ids(self) -> list[str]:
        return [handle.id for handle in self.finish(self.client.list())]

    def pause(self, sandbox: str) -> None:
        self.finish(self._handles[sandbox].pause())

    def resume(self, sandbox: str) -> None:
        self.finish(self._handles[sandbox].resume())

    def stop(self, sandbox: str) -> None:
        self.finish(self._handles.pop(sandbox).stop())

    def run(self, sandbox: str, command: str) -> bytes:
        result = self.finish(self._handles[sandbox].run(command))
        expect(result.exit_code, 0)
        return bytes(result.stdout_bytes)

    def put(self, sandbox: str, source: Path) -> None:
        self.finish(self._handles[sandbox].files.upload(source, f"{HOME}/{source.name}"))

    def get(self, sandbox: str, target: Path) -> None:
        self.finish(self._handles[sandbox].files.download(f"{HOME}/{target.name}", target))

    def diff(self, sandbox: str) -> list[str]:
        return [change.path for change in self.finish(self._handles[sandbox].diff())]

    def snapshot(self, sandbox: str, name: str) -> str:
        return str(self.finish(self._handles[sandbox].snapshot(name)).name)


@contextlib.contextmanager
def asynchronous(system: Dsec) -> Iterator[Interface]:
    with contextlib.closing(uvloop.new_event_loop()) as loop:
        client = system.async_client()
        try:
            yield Sdk(client, loop.run_until_complete, ASYNC)
        finally:
            loop.run_until_complete(client.close())
