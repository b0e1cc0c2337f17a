"""Taking turns: how many calls run at once, and how one that is no longer wanted gets out of the way."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Iterator

from dsec_schemas.errors import NotFound


class Claim:
    """One operation's wish to run. Its task is never cancelled, because a request to a launcher must not be."""

    def __init__(self) -> None:
        self.withdrawn = False
        self._enders: set[Callable[[], object]] = set()

    def withdraw(self) -> None:
        if not self.withdrawn:
            self.withdrawn = True
            for end in list(self._enders):
                end()

    def check(self) -> None:
        if self.withdrawn:
            raise NotFound("the call was cancelled")

    @contextlib.contextmanager
    def ending_by(self, end: Callable[[], object]) -> Iterator[None]:
        self.check()
        self._enders.add(end)
        try:
            yield
        finally:
            self._enders.remove(end)


class Places:
    """A number of places. Those who wait stand in *lines*, and the lines take turns."""

    def __init__(self, size: int) -> None:
        self.size = self._free = size
        self._lines: dict[object, deque[asyncio.Future[bool]]] = {}

    async def enter(self, line: object, claim: Claim) -> None:
        claim.check()
        if self._free:
            self._free -= 1
            return
        turn: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._lines.setdefault(line, deque()).append(turn)
        with claim.ending_by(lambda: None if turn.done() else turn.set_result(False)):
            if not await turn:
                claim.check()

    def leave(self) -> None:
        while self._lines:
            waiting = self._lines.pop(line := next(iter(self._lines)))
            turn = waiting.popleft()
            if waiting:
                self._lines[line] = waiting
            if not turn.done():
                turn.set_result(True)
                return
        self._free += 1
