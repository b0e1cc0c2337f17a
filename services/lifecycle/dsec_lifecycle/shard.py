"""One shard's part of the event log: reading it in order, and knowing which of our own events it has."""

import asyncio
import contextlib
import logging
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import nats.errors
from nats.aio.msg import Msg
from nats.js import JetStreamContext
from nats.js.api import ConsumerConfig, DeliverPolicy

from dsec_common.bus import Away
from dsec_common.changes import Changes
from dsec_common.consumer import sequence_of
from dsec_common.event_log import next_message
from dsec_schemas import events, streams, subjects
from dsec_schemas.errors import InfrastructureError
from dsec_schemas.state import State

log = logging.getLogger(__name__)
BUS_ERRORS = (nats.errors.Error, TimeoutError)
BEHIND = 30.0


@dataclass(slots=True)
class Write:
    subject: str
    payload: bytes
    stored: asyncio.Future[int]
    """Its sequence number, or 0 if the shard was given up first."""
    sent: float = math.inf


class Shard:
    """Up to its claim the log is replayed into `past`. After that the nodes' events go to `apply`."""

    def __init__(
        self,
        stream: JetStreamContext,
        number: int,
        apply: Callable[[events.AnyEvent], None],
        lose: Callable[[str], None],
    ) -> None:
        self._stream, self.number, self._apply, self._lose = stream, number, apply, lose
        self._filter = subjects.event("*", number, "*", "*", "*")
        self._subscriptions: list[JetStreamContext.PushSubscription] = []
        self.past: State | None = State()
        self.on_claim: Callable[[State], None] = lambda _: None
        self.epoch = self.received = self._quiet = 0
        self.unsaved = 0
        """Events since its last checkpoint."""
        self.unconfirmed: deque[Write] = deque()
        self.closed = False
        self.moved = Changes()

    @property
    def position(self) -> int:
        """It has had all of its events up to here."""
        return max(self.received, self._quiet)

    async def follow(self) -> None:
        """Called again, it replaces the consumer: one can go quiet, as when NATS restarts."""
        await self.unfollow()
        config = ConsumerConfig(deliver_policy=DeliverPolicy.BY_START_SEQUENCE, opt_start_seq=self.received + 1)
        subscription = await self._stream.subscribe(
            self._filter, cb=self._receive, stream=streams.EVENTS, config=config, ordered_consumer=True
        )
        self._subscriptions.append(subscription)
        if self.closed:
            await self.unfollow()

    async def unfollow(self) -> None:
        while self._subscriptions:
            with contextlib.suppress(*BUS_ERRORS):
                await self._subscriptions.pop().unsubscribe()

    def close(self) -> None:
        self.closed = True
        while self.unconfirmed:
            _settle(self.unconfirmed.popleft(), 0)
        self.moved.announce()

    async def _receive(self, message: Msg) -> None:
        sequence = sequence_of(message)
        if sequence <= self.received or self.closed:
            return
        self.received = sequence
        self.unsaved += 1
        if self.unconfirmed and message.data == self.unconfirmed[0].payload:
            _settle(self.unconfirmed.popleft(), sequence)
        else:
            try:
                event = events.parse(message.data)
                if not event.batch.startswith(f"{self.number:02x}"):
                    raise ValueError("it is on the subject of another shard")
            except ValueError as error:
                log.error("skipping event %d, which cannot be read: %s", sequence, error)
            except InfrastructureError as error:
                self._lose(str(error))
            else:
                self._take(event, sequence)
        self.moved.announce()

    def _take(self, event: events.AnyEvent, sequence: int) -> None:
        if past := self.past:
            past.apply(event, sequence)
            if sequence == self.epoch:
                self.past = None
                self.on_claim(past)
        elif event.writer == "node":
            self._apply(event)
        elif event.type == "claimed" or (event.epoch or 0) > self.epoch:
            self._lose("another replica has claimed it")
        elif event.epoch == self.epoch:
            self._lose("JetStream stored an event without the one before it")

    async def unread(self, end: int) -> int | None:
        """The first of its events that it has yet to get, up to `end`, which the log has reached."""
        if (position := self.position) >= end:
            return None
        following = await next_message(self._stream, streams.EVENTS, self._filter, position + 1)
        if following and following.seq and following.seq <= end:
            return following.seq
        self._quiet = max(self._quiet, end)
        return None

    async def reach(self, end: int) -> None:
        while not self.closed and (sequence := await self.unread(end)):
            if not await self.moved.until(lambda: self.closed or self.received >= sequence, BEHIND):
                raise Away("lifecycle has fallen behind its event log")


def _settle(write: Write, sequence: int) -> None:
    if not write.stored.done():
        write.stored.set_result(sequence)
