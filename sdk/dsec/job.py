"""All the sandboxes of one job, in one call."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Generator
from typing import Any, Self, get_args

from dsec.blocking import Blocking, Forwarded, blocking
from dsec.sandbox import AsyncSandbox
from dsec_schemas.errors import NotFound, SandboxLost
from dsec_schemas.sandboxes import Phase

AT_ONCE = 64
Members = Callable[[], Awaitable[list[tuple[Phase, AsyncSandbox]]]]


class AsyncJob:
    def __init__(self, name: str, members: Members) -> None:
        self.name, self._members = name, members

    def __repr__(self) -> str:
        return f"AsyncJob({self.name!r})"

    def __await__(self) -> Generator[Any, None, Self]:
        """`client.job(...)` may be awaited like the client's other methods, or used as it is."""
        return asyncio.sleep(0, self).__await__()

    async def _each(self, act: Callable[[AsyncSandbox], Awaitable[int | None]], *phases: Phase) -> int:
        """One that ends meanwhile is no error. Any other failure is raised once the rest are done."""
        slots = asyncio.Semaphore(AT_ONCE)

        async def one(sandbox: AsyncSandbox) -> int:
            async with slots:
                with contextlib.suppress(NotFound, SandboxLost):
                    return await act(sandbox) or 0
            return 0

        work = [one(sandbox) for phase, sandbox in await self._members() if phase in phases]
        total = 0
        for result in await asyncio.gather(*work, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
            total += result
        return total

    async def pause(self) -> int:
        """Pause those that are running. Returns the bytes freed."""
        return await self._each(AsyncSandbox.pause, "running")

    async def resume(self) -> None:
        await self._each(AsyncSandbox.resume, "paused")

    async def stop(self) -> None:
        """The queued ones go first, so that none starts in the room that the others leave."""
        await self._each(AsyncSandbox.stop, "queued")
        await self._each(AsyncSandbox.stop, *get_args(Phase))


class Job(Blocking[AsyncJob]):
    name = Forwarded[str]()
    pause = blocking(AsyncJob.pause)
    resume = blocking(AsyncJob.resume)
    stop = blocking(AsyncJob.stop)
