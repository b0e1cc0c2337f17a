"""What every adapter needs: the process's client, and images by the names that Docker would know them by."""

import asyncio
import functools
import re
from collections.abc import Callable, Coroutine, Hashable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from dsec.client import AsyncClient
from dsec.connection import find_access
from dsec.sandbox import AsyncSandbox
from dsec_schemas.errors import InvalidRequest
from dsec_schemas.images import SOURCES, ImageConfig

T = TypeVar("T")

IDLE_TIMEOUT = 2 * 3600
"""These tools cannot resume a sandbox that has ended, and a rate-limited model may be silent for long."""

BUILD_NETWORK = ("public",)
"""Their Dockerfiles are written for Docker, where RUN reaches the internet."""

_WAITS_FOR_EVER = re.compile(r"((/bin/)?(ba)?sh -c )?(tail -f /dev/null|sleep infinity)")


class Once(Generic[T]):
    """Work that many callers share, by key. A failure is not kept, and work that nobody waits for is cancelled."""

    def __init__(self) -> None:
        self._values: dict[Hashable, T] = {}
        self._running: dict[Hashable, tuple[asyncio.Task[T], set[object]]] = {}

    async def get(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if key in self._values:
            return self._values[key]
        here, me = (asyncio.get_running_loop(), key), object()
        if here not in self._running:
            self._running[here] = asyncio.create_task(work()), set()
        task, waiters = self._running[here]
        waiters.add(me)
        try:
            value = self._values[key] = await asyncio.shield(task)
            return value
        finally:
            waiters.remove(me)
            if not waiters:
                del self._running[here]
                task.cancel()

    def forget(self) -> None:
        self._values.clear()


_client = functools.cache(AsyncClient)


def client() -> AsyncClient:
    """One for all of a process's sandboxes, so that none pays for a connection."""
    access = find_access()
    return _client(access.url, access.token, ca=access.ca)


async def reference(name: str) -> str:
    """As in a Dockerfile's FROM: an image of the project, or else one in a registry."""
    return name if name.startswith(SOURCES) or await client().images.first_use.existing(name) else f"docker://{name}"


async def look_up(name: str) -> tuple[str, ImageConfig]:
    """Its `reference` and its config. It is imported if need be."""
    images, image = client().images, await reference(name)
    return image, (await (images.first_use.image(image) if image.startswith("docker://") else images.get(image))).config


def merged(options: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Options of `create`. Naming one variable or label keeps the others."""
    tables = [name for name in ("env", "secrets", "labels") if isinstance(overrides.get(name), Mapping)]
    return {**options, **overrides} | {name: {**(options.get(name) or {}), **overrides[name]} for name in tables}


def as_name(text: str) -> str:
    """The nearest thing to `text` that can name a job or an image."""
    return re.sub(r"[^A-Za-z0-9_-]+", "-", text).strip("_-")[:100] or "task"


async def start_main(sandbox: AsyncSandbox, argv: Sequence[str]) -> None:
    """Start what would be a container's main process. As a background job, it lets a forgotten sandbox idle out."""
    if argv and not _WAITS_FOR_EVER.fullmatch(" ".join(argv)):
        script = 'command -v "$1" >/dev/null || exit; "$@" >/dev/null 2>&1 &'
        if not (result := await sandbox.run(["/bin/sh", "-c", script, "sh", *argv])).ok:
            raise InvalidRequest(f"cannot start the image's command {argv[0]}: {result.stderr.strip() or 'not found'}")
