"""Waiting, for a limited time, until something is true."""

import asyncio
import time
from collections.abc import Callable


class Changes:
    """Whoever changes the state calls `announce`. Cheaper than `asyncio.Condition` and `wait_for`."""

    __slots__ = ("__weakref__", "_waiters")

    def __init__(self) -> None:
        self._waiters: set[asyncio.Future[None]] = set()

    def announce(self) -> None:
        for waiter in self._waiters:
            _wake(waiter)

    async def until(self, condition: Callable[[], object], timeout: float) -> bool:
        """False if the time ran out first."""
        loop = asyncio.get_running_loop()
        deadline = time.monotonic() + timeout
        while not condition():
            if (left := deadline - time.monotonic()) <= 0:
                return False
            self._waiters.add(waiter := loop.create_future())
            timer = loop.call_later(left, _wake, waiter)
            try:
                await waiter
            finally:
                timer.cancel()
                self._waiters.discard(waiter)
        return True


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
