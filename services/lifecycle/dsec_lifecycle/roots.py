"""Asking imagefs for the layers of a root, as seldom as is safe.

A change to the catalog is announced before its client is answered, and so reaches us before that client's next create.
With several servers it may reach us before the imagefs that we then ask, whose old answer would last. So there, none
is kept.
"""

import asyncio
import time
from collections.abc import Hashable

from nats.aio.client import Client
from nats.aio.msg import Msg

from dsec_common import bus
from dsec_schemas import subjects
from dsec_schemas.images import Resolve, Resolved

FRESH = 1.0
"""Seconds for which answers are kept, since a writer may die before it announces."""


class Roots:
    def __init__(self, nats: Client, servers: int) -> None:
        self._nats, self._keeps = nats, servers == 1
        self._unsent: dict[Hashable, asyncio.Task[Resolved]] = {}
        self._answers: dict[Hashable, Resolved] = {}
        self._seen, self._until = (0, 0), 0.0

    async def open(self) -> None:
        async def ignore(_: Msg) -> None:
            """nats-py counts it as its bytes arrive, before the handler of any later message runs."""

        self._announcements = await self._nats.subscribe(subjects.CATALOG_CHANGED, cb=ignore)

    def _current(self) -> dict[Hashable, Resolved]:
        news = self._announcements.delivered, self._nats.stats["reconnects"]
        if news != self._seen or time.monotonic() > self._until:
            self._answers, self._seen, self._until = {}, news, time.monotonic() + FRESH
        return self._answers

    async def resolve(self, project: str, request: Resolve) -> Resolved:
        """Like requests share a question that has yet to be sent. So no answer is older than its request."""

        async def ask() -> Resolved:
            del self._unsent[key]
            answers = self._current()  # an answer that crosses an announcement goes where nobody looks again
            answer = await bus.ask(self._nats, subjects.images(project, "resolve"), request, Resolved, 5)
            if answer.lasting and self._keeps:
                answers[key] = answer
            return answer

        if known := self._current().get(key := (project, request.image, *request.layers)):
            return known
        if key not in self._unsent:
            self._unsent[key] = asyncio.create_task(ask())
        return await self._unsent[key]
