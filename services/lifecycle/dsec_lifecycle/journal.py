"""The event log and the state that it folds to.

Our own events change the state at once and are written in that order. If one cannot be written, the
process ends, and the next one reads the truth from the log.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable

import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js.api import ConsumerConfig, DeliverPolicy

from dsec_common.changes import Changes
from dsec_common.event_log import append, store
from dsec_common.service import background
from dsec_schemas import events, streams, subjects, wire
from dsec_schemas.errors import InfrastructureError
from dsec_schemas.sandboxes import SHARDS
from dsec_schemas.state import State

log = logging.getLogger(__name__)
STALL = 1.0


class Journal:
    def __init__(self, bus: Client) -> None:
        self.bus, self.stream = bus, bus.jetstream()
        self.state = State()
        self.observers: list[Callable[[events.AnyEvent], None]] = []
        self.position = self._epoch = 0
        self.moved = Changes()
        self._superseded = False

    @property
    def live(self) -> bool:
        """False while it replays what earlier processes saw."""
        return self.position >= self._epoch > 0

    async def open(self, replicas: int, trajectory_bytes: int) -> None:
        """Claim every shard, and replay the log up to that claim."""
        await self._declare(replicas, trajectory_bytes)
        self._epoch = await append(self.bus, events.Claimed(shards=list(range(SHARDS))), patience=0)
        background(self._follow(), vital=True)
        while not await self.moved.until(lambda: self.live, 10):
            log.info("replayed %d of %d events", self.position, self._epoch)

    async def _declare(self, replicas: int, trajectory_bytes: int) -> None:
        known = {info.config.name for info in await self.stream.streams_info()}
        for config in streams.configs(trajectory_bytes):
            config.num_replicas = replicas
            await (self.stream.update_stream if config.name in known else self.stream.add_stream)(config)

    def write(self, event: events.AnyEvent) -> asyncio.Task[int]:
        """Raises `InvalidRequest`, and changes nothing, if the event is too large."""
        event.epoch = self._epoch
        written = background(store(self.bus, event.subject, wire.encode(event), patience=0), vital=True)
        self._apply(event)
        return written

    def _apply(self, event: events.AnyEvent, sequence: int = 0) -> None:
        self.state.apply(event, sequence)
        for observer in self.observers:
            observer(event)

    async def _end(self) -> int:
        return (await self.stream.stream_info(streams.EVENTS)).state.last_seq

    async def catch_up(self) -> None:
        """Returns once the state shows all that had been written when it was called."""
        end = await self._end()
        if not await self.moved.until(lambda: self.position >= end, 30):
            raise InfrastructureError("lifecycle has fallen behind its event log")

    async def _receive(self, message: Msg) -> None:
        sequence = message.metadata.sequence.stream
        if sequence <= self.position:
            return
        *_, writer, _, kind = message.subject.split(".")
        if sequence <= self._epoch or writer != "lifecycle":
            try:
                event = events.parse(message.data)
            except ValueError as error:
                log.error("skipping event %d, which cannot be read: %s", sequence, error)
            else:
                self._apply(event, sequence)
        elif kind == "claimed":
            self._superseded = True
        self.position = sequence
        self.moved.announce()

    async def _follow(self) -> None:
        """A consumer can go quiet, for one when NATS restarts. Then start another from where we are."""
        everything = subjects.event("*", "*", "*", "*", "*")
        while True:
            with contextlib.suppress(nats.errors.Error, asyncio.TimeoutError):
                config = ConsumerConfig(deliver_policy=DeliverPolicy.BY_START_SEQUENCE, opt_start_seq=self.position + 1)
                subscription = await self.stream.subscribe(
                    everything, cb=self._receive, stream=streams.EVENTS, config=config, ordered_consumer=True
                )
                try:
                    await self._watch()
                finally:
                    await subscription.unsubscribe()
            await asyncio.sleep(0.1)

    async def _watch(self) -> None:
        while True:
            end, before = await self._end(), self.position
            await asyncio.sleep(STALL)
            if self._superseded:
                raise RuntimeError("another lifecycle process has claimed the shards")
            if before == self.position < end:
                return
