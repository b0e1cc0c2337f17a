"""One job: whether a trainer is attached, and what waits for it."""

import asyncio
import bisect
import itertools
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Generic, TypeVar

from dsec_common.changes import Changes
from dsec_schemas.fields import new_id
from dsec_schemas.rollouts import LEASE, Rollout

if TYPE_CHECKING:
    from dsec_rollouts.loop import Loop
    from dsec_rollouts.turns import Question

T = TypeVar("T")


class Board(Generic[T]):
    """Open items in the order in which they came. A cursor from another board stands for the start."""

    def __init__(self) -> None:
        self.changes = Changes()
        self._name, self._numbers = new_id(), itertools.count(1)
        self._places: dict[Hashable, int] = {}
        self._items: dict[int, T] = {}
        self._order: list[int] = []

    def __len__(self) -> int:
        return len(self._order)

    def get(self, key: Hashable) -> T | None:
        return self._items.get(self._places.get(key, 0))

    def add(self, key: Hashable, item: T) -> None:
        place = self._places[key] = next(self._numbers)
        self._items[place] = item
        self._order.append(place)
        self.changes.announce()

    def remove(self, key: Hashable) -> None:
        if place := self._places.pop(key, None):
            del self._items[place], self._order[bisect.bisect_left(self._order, place)]

    def after(self, cursor: str, limit: int) -> list[tuple[str, T]]:
        """The next items, each with the cursor that lies just past it."""
        name, _, place = cursor.partition(":")
        first = bisect.bisect_right(self._order, int(place)) if name == self._name and place.isdecimal() else 0
        return [(f"{self._name}:{place}", self._items[place]) for place in self._order[first : first + limit]]


class Job:
    def __init__(self, forget: Callable[[], object]) -> None:
        self.loops: dict[str, Loop] = {}
        self.questions: Board[Question] = Board()
        self.finished: Board[Rollout] = Board()
        self.trainer: str | None = None
        self.users = 0
        """Requests that are working with this object."""
        self._lease: asyncio.TimerHandle | None = None
        self._forget = forget

    @property
    def attached(self) -> bool:
        return self._lease is not None

    def renew(self) -> None:
        if self._lease:
            self._lease.cancel()
        self._lease = asyncio.get_running_loop().call_later(LEASE, self.detach)

    def detach(self) -> None:
        if self._lease:
            self._lease.cancel()
            self._lease = None
        for loop in self.loops.values():
            loop.changes.announce()
        self.forget_if_empty()

    def forget_if_empty(self) -> None:
        if not (self.users or self.attached or self.loops or self.finished):
            self._forget()

    def wake_polls(self) -> None:
        self.questions.changes.announce()
        self.finished.changes.announce()

    def finish(self, rollout: Rollout) -> None:
        self.loops.pop(rollout.id, None)
        self.finished.add(rollout.id, rollout)
        if not self.loops:
            self.wake_polls()
