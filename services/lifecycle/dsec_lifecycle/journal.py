"""The shards that this replica owns, and the state that their events fold to.

Our own events change the state at once and are written in that order. One counts as stored when it comes back from the
log with no other replica's claim before it. If one does not, its shard is given up, and the next owner, who may be
this replica again, reads the truth from the log.
"""

import asyncio
import contextlib
import functools
import logging
import time
from collections import deque
from collections.abc import Callable, Collection

from nats.aio.client import Client

from dsec_common.bus import Away
from dsec_common.event_log import append
from dsec_common.service import background
from dsec_lifecycle.shard import BEHIND, BUS_ERRORS, Shard, Write
from dsec_lifecycle.shelf import Shelf
from dsec_schemas import events, streams, wire
from dsec_schemas.errors import InfrastructureError
from dsec_schemas.sandboxes import SHARDS, shard_of
from dsec_schemas.state import State

log = logging.getLogger(__name__)
TICK = 0.5
LOST_AFTER = 2.0
"""Seconds after which an event that the log does not have is taken to be lost."""
LEASE = 3.0
"""After standing still for longer, a replica looks for others' claims before it writes. They wait longer than this."""


class Journal:
    def __init__(self, bus: Client, replicated: bool = False) -> None:
        self.bus, self.stream, self._replicated = bus, bus.jetstream(timeout=3), replicated
        self.shelf = Shelf(self.stream)
        self.state = State()
        self.claimed: dict[int, Shard] = {}
        """Those that it owns, and those that it is still loading."""
        self.owned: dict[int, Shard] = {}
        self.observers: list[Callable[[events.AnyEvent], None]] = []
        """Called after each new event."""
        self.heirs: list[Callable[[State], None]] = []
        """Called with the state of each shard that is gained."""
        self.mourners: list[Callable[[], None]] = []
        """Called after shards have been given up."""
        self._outbox: deque[tuple[Shard, Write]] = deque()
        self._posted = asyncio.Event()
        self._awake, self._doubt, self._reconnects = time.monotonic(), False, 0

    @property
    def position(self) -> int:
        return max((shard.position for shard in self.owned.values()), default=0)

    def owns(self, shard: int | None) -> bool:
        """That shard, or all."""
        return len(self.owned) == SHARDS if shard is None else shard in self.owned

    def require(self, shard: int) -> Shard:
        if shard not in self.owned:
            raise Away(f"shard {shard} is changing hands")
        return self.owned[shard]

    def adopt(self, number: int) -> None:
        """Begin to claim a shard and load it."""
        self.claimed[number] = shard = Shard(
            self.stream, number, self._apply, lambda cause: self.give_up([number], cause)
        )
        shard.on_claim = functools.partial(self._inherit, shard)
        background(self._load(shard), vital=True)

    async def _load(self, shard: Shard) -> None:
        assert shard.past
        try:
            epoch = await append(self.bus, events.Claimed.of(shard.number), patience=0)
            shard.received = await self.shelf.restore(shard.number, shard.past)
            if shard.received >= epoch:
                raise Away("another replica has claimed it since")
            shard.epoch = epoch
            await shard.follow()
        except (InfrastructureError, *BUS_ERRORS) as error:
            await asyncio.sleep(TICK)
            if not shard.closed:
                self.give_up([shard.number], f"it cannot be loaded: {error!r}")

    def _inherit(self, shard: Shard, past: State) -> None:
        self.state.merge(past)
        self.owned[shard.number] = shard
        log.info("owning shard %d, with %d sandboxes", shard.number, len(past.live))
        for heir in self.heirs:
            heir(past)

    def give_up(self, numbers: Collection[int], cause: str) -> None:
        log.warning("giving up shards %s: %s", sorted(numbers), cause)
        for number in numbers:
            self.owned.pop(number, None)
            (shard := self.claimed.pop(number)).close()
            background(shard.unfollow())
        self.state.drop(numbers)
        for mourner in self.mourners:
            mourner()

    def write(self, event: events.AnyEvent) -> asyncio.Future[int]:
        """Gives its sequence number, or 0 if it does not count. Raises `InvalidRequest` if it is too large."""
        stored = asyncio.get_running_loop().create_future()
        if not (shard := self.owned.get(shard_of(event.batch))):
            stored.set_result(0)
            return stored
        event.epoch = shard.epoch
        if self._replicated and isinstance(event, events.About):
            event.rivals = True
        write = Write(event.subject, wire.encode(event), stored)
        shard.unconfirmed.append(write)
        self._outbox.append((shard, write))
        self._posted.set()
        self._apply(event)
        return stored

    def _apply(self, event: events.AnyEvent) -> None:
        self.state.apply(event)
        for observer in self.observers:
            observer(event)

    async def _end(self) -> int:
        """The log's last sequence number. Only another owner's checkpoint lets it be cut past what we have read."""
        kept = (await self.stream.stream_info(streams.EVENTS)).state
        if missed := [one.number for one in self.claimed.values() if one.epoch and one.position + 1 < kept.first_seq]:
            self.give_up(missed, "the log has been trimmed past what this replica has read")
        return kept.last_seq

    def _shards(self, number: int | None) -> list[Shard]:
        return list(self.owned.values()) if number is None else [self.require(number)]

    async def flush(self, number: int | None = None) -> None:
        """Returns once all that we have written to that shard, or to any, is stored."""
        shards = self._shards(number)
        last = [shard.unconfirmed[-1].stored for shard in shards if shard.unconfirmed]
        if last and (await asyncio.wait(last, timeout=BEHIND))[1]:
            raise Away("the event log takes nothing")
        if any(shard.closed for shard in shards):
            raise Away("a shard has changed hands")

    async def catch_up(self, number: int | None = None) -> None:
        """Returns once that shard's state, or all of ours, is stored and shows all that the log had at the call."""
        shards = self._shards(number)
        await self.flush(number)
        await self._read_to_the_end(shards)
        if any(shard.closed for shard in shards):
            raise Away("a shard has changed hands")

    async def _read_to_the_end(self, shards: list[Shard]) -> None:
        try:
            end = await self._end()
            if behind := [shard.reach(end) for shard in shards if shard.position < end]:
                await asyncio.gather(*behind)
        except BUS_ERRORS as error:
            raise Away(f"the event log is out of reach: {error!r}") from None

    def _in_doubt(self) -> bool:
        """Whether another replica may have taken us for dead. Nodes would obey even an order that the fold ignores."""
        reconnects = self.bus.stats["reconnects"]
        if reconnects != self._reconnects or not self.bus.is_connected or time.monotonic() > self._awake + LEASE:
            self._doubt, self._reconnects = True, reconnects
        return self._doubt

    async def _post(self) -> None:
        while True:
            await self._posted.wait()
            self._posted.clear()
            while self._outbox:
                try:
                    if self._in_doubt():
                        self._doubt, self._awake = False, time.monotonic()
                        await self._read_to_the_end(self._shards(None))
                        continue
                    shard, write = self._outbox.popleft()
                    if not shard.closed:
                        write.sent = time.monotonic()
                        await self.bus.publish(write.subject, write.payload)
                except (Away, *BUS_ERRORS):
                    self._doubt = True
                    await asyncio.sleep(0.1)

    async def _stay_awake(self) -> None:
        while True:
            self._in_doubt()
            self._awake = time.monotonic()
            await asyncio.sleep(TICK)

    async def _check(self, shard: Shard, end: int, asked: float) -> None:
        if sequence := await shard.unread(end):
            before = shard.received
            await shard.moved.until(lambda: shard.closed or shard.received >= sequence, 2 * TICK)
            if shard.received == before < sequence and not shard.closed:
                await shard.follow()
        elif shard.unconfirmed and shard.unconfirmed[0].sent < asked - LOST_AFTER:
            self.give_up([shard.number], f"JetStream did not store a message on {shard.unconfirmed[0].subject}")

    async def run(self) -> None:
        background(self._post(), vital=True)
        background(self._stay_awake(), vital=True)
        while True:
            await asyncio.sleep(TICK)
            with contextlib.suppress(*BUS_ERRORS):
                asked, end = time.monotonic(), await self._end()
                await asyncio.gather(*(self._check(one, end, asked) for one in self.claimed.values() if one.epoch))
