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
        self._freed, self._still, self._over = 0, False, False
        self.since: float | None = None
        """When its owner paused it, or idling did. The node's own pause counts towards no timeout."""
        self.resumed = 0.0
        self.benched: asyncio.Event | None = None
        """While the node has paused it. Operations then wait for this, instead of resuming it."""

    async def pause(self) -> int:
        async with self._switching:
            if self.since is None and not self._over:
                await self._stand_still()
                self.since = time.monotonic()
            return self._freed

    async def resume(self) -> None:
        while self.benched:
            await self.benched.wait()
        await self.lift()

    async def lift(self) -> None:
        """End the owner's pause, without waiting for the end of the node's."""
        if self._still or self._switching.locked():
            async with self._switching:
                if self.since is not None:
                    self.since, self.resumed = None, time.monotonic()
                await self._go_on()

    async def _stand_still(self) -> None:
        if not (self._still or self._over):
            self._freed, self._still = await self._runner.pause(), True
            await self._report(Paused, freed=self._freed)

    async def _go_on(self) -> None:
        if self._still and self.since is None and not (self.benched or self._over):
            await self._runner.resume()
            self._still = False
            await self._report(Resumed)

    def unswitched(self) -> asyncio.Lock:
        """While this is held, it is neither paused nor resumed."""
        return self._switching

    def end(self) -> None:
        self._over = True

    async def bench(self) -> None:
        if self.benched or self._over:
            return
        self.benched = asyncio.Event()
        async with self._switching:
            await self._stand_still()

    async def unbench(self) -> None:
        if self.benched:
            self.benched.set()
            self.benched = None
            async with self._switching:
                await self._go_on()

    async def close(self) -> None:
        """Returns once no pause or resume is under way, and none will be."""
        self.end()
        await self.unbench()
        async with self._switching:
            pass
