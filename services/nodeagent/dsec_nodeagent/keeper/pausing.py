"""Whether a sandbox is paused, and for whose sake."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from dsec_nodeagent.keeper.backend import Runner
from dsec_schemas.events import Paused, Resumed


class Pausing:
    def __init__(self, runner: Runner, report: Callable[..., Awaitable[None]]) -> None:
        self._runner, self._report = runner, report
        self._switching = asyncio.Lock()
        self._freed, self._over = 0, False
        self.since: float | None = None
        self.resumed = 0.0
        self.benched: asyncio.Event | None = None
        """While the node has paused it. Operations then wait for this, instead of resuming it."""

    async def pause(self) -> int:
        async with self._switching:
            if self.since is None and not self._over:
                self._freed = await self._runner.pause()
                self.since = time.monotonic()
                await self._report(Paused, freed=self._freed)
            return self._freed

    async def resume(self) -> None:
        if self.benched:
            await self.benched.wait()
        if self.since is None and not self._switching.locked():
            return
        async with self._switching:
            if self.since is not None and not self._over:
                await self._runner.resume()
                self.since, self.resumed = None, time.monotonic()
                await self._report(Resumed)

    def unswitched(self) -> asyncio.Lock:
        """While this is held, it is neither paused nor resumed."""
        return self._switching

    def end(self) -> None:
        self._over = True

    async def bench(self) -> None:
        self.benched = asyncio.Event()
        await self.pause()

    async def unbench(self) -> None:
        if self.benched:
            self.benched.set()
            self.benched = None
            await self.resume()

    async def close(self) -> None:
        """Returns once no pause or resume is under way, and none will be."""
        self.end()
        await self.unbench()
        async with self._switching:
            pass
