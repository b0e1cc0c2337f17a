"""The HTTP gateway, through E2B's Python SDK."""

from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import e2b

from benchmarks.interfaces import HOME, Interface
from benchmarks.systems import expect
from benchmarks.systems.sdk import Dsec


def settings(system: Dsec) -> dict[str, Any]:
    found = {name.lower(): system.env[f"E2B_{name}"] for name in ("API_URL", "SANDBOX_URL", "API_KEY")}
    expect({urlsplit(found[name]).hostname for name in ("api_url", "sandbox_url")}, {"127.0.0.1"})  # never E2B's cloud
    return found


class Gateway(Interface):
    name = "dsec, HTTP"
    lacks = ("tree", "diff")

    def __init__(self, system: Dsec) -> None:
        self._settings = settings(system)
        self._handles: dict[str, e2b.Sandbox] = {}

    def create(self, image: str | None = None) -> str:
        handle = e2b.Sandbox.create(image or "python", timeout=3600, **self._settings)
        self._handles[handle.sandbox_id] = handle
        return handle.sandbox_id

    def ids(self) -> list[str]:
        return [info.sandbox_id for info in e2b.Sandbox.list(**self._settings).next_items()]

    def pause(self, sandbox: str) -> None:
        self._handles[sandbox].pause()

    def resume(self, sandbox: str) -> None:
        self._handles[sandbox].connect(3600)

    def stop(self, sandbox: str) -> None:
        expect(self._handles.pop(sandbox).kill(), True)

    def run(self, sandbox: str, command: str) -> bytes:
        return self._handles[sandbox].commands.run(command, user="root").stdout.encode()

    def put(self, sandbox: str, source: Path) -> None:
        with source.open("rb") as file:
            self._handles[sandbox].files.write(f"{HOME}/{source.name}", file, user="root", request_timeout=600)

    def get(self, sandbox: str, target: Path) -> None:
        with target.open("wb") as file:
            file.writelines(self._handles[sandbox].files.read(f"{HOME}/{target.name}", "stream", user="root"))

    def snapshot(self, sandbox: str, name: str) -> str:
        return self._handles[sandbox].create_snapshot().snapshot_id
