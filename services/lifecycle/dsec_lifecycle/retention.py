"""Taking checkpoints, and trimming the streams up to what they cover.

A shard gets a checkpoint when replaying its events would cost more than taking one. A few of them, spread over the
history that is kept, are *landmarks*. The log is cut only at landmarks, so that its readers can begin from them.
"""

import asyncio
import itertools
import logging
import time
from collections.abc import Iterable, Iterator

from nats.js import JetStreamContext
from nats.js.api import StreamState

from dsec_common.event_log import next_message
from dsec_common.settings import Settings
from dsec_lifecycle.journal import Journal
from dsec_lifecycle.shard import BUS_ERRORS, Shard
from dsec_schemas import checkpoints, streams
from dsec_schemas.checkpoints import Checkpoint, Part
from dsec_schemas.errors import InfrastructureError
from dsec_schemas.fields import new_id
from dsec_schemas.sandboxes import SHARDS
from dsec_schemas.state import Batch

log = logging.getLogger(__name__)
LANDMARKS = 8
FEWEST_EVENTS = 2000
SLICE = 4000
"""So many sandboxes are copied in one go, with each batch counted as `BATCH_COST` more."""
BATCH_COST = 8
ABANDONED_AFTER, ABANDONED_WHEN_FULL = 30 * 86400, 3600
"""An order that has lain unread for this long holds up the trimming no more. *Full* is twice the log's set size."""
STEP = 256
"""Requests deleted in one go. Each has a subject of its own, which NATS 2.9 keeps in memory for good if it drops the
request with the rest of a file."""


def _slices(batches: Iterable[Batch]) -> Iterator[list[Batch]]:
    some, cost = [], 0
    for batch in batches:
        some.append(batch)
        if (cost := cost + BATCH_COST + len(batch.sandboxes)) >= SLICE:
            yield some
            some, cost = [], 0
    yield some


class Retention:
    def __init__(self, journal: Journal, settings: Settings) -> None:
        self._journal, self._stream, self._shelf = journal, journal.stream, journal.shelf
        self._seconds, self._bytes = settings.history, settings.history_size

    async def run(self) -> None:
        tick = min(2, self._seconds / LANDMARKS)
        for number in itertools.count():
            await asyncio.sleep(tick)
            try:
                await self._tend(thorough=number % 5 == 0)
            except (InfrastructureError, *BUS_ERRORS) as error:
                log.warning("checkpoints and trimming must wait: %r", error)

    async def _tend(self, thorough: bool) -> None:
        state, owned = self._journal.state, self._journal.owned
        cost = (len(state.sandboxes) + BATCH_COST * len(state.batches)) / max(1, len(owned))
        kept = (await self._stream.stream_info(streams.EVENTS)).state
        for shard in list(owned.values()):
            due = shard.unsaved >= max(FEWEST_EVENTS, cost / 16)
            if due or thorough:
                await self._save(shard, due, kept)
        if thorough and self._journal.owns(0):
            await self._trim_events(kept)
            await self._trim_requests()

    def _events_kept(self, kept: StreamState) -> float:
        return self._bytes * max(1, kept.messages) / max(1, kept.bytes)

    async def _save(self, shard: Shard, due: bool, kept: StreamState) -> None:
        older, revision = await self._shelf.index(shard.number)
        landmarks = [one for one in older if one.landmark and one.position + 1 >= kept.first_seq]
        at, position = (landmarks[-1].at, landmarks[-1].position) if landmarks else (0, 0)
        landmark = shard.position > position and (
            time.time() - at >= self._seconds / LANDMARKS
            or shard.position - position >= self._events_kept(kept) / LANDMARKS
        )
        if due or landmark:
            unsaved = shard.unsaved
            await self._shelf.commit(shard.number, [*landmarks, await self._take(shard, landmark)], revision)
            shard.unsaved -= unsaved

    async def _take(self, shard: Shard, landmark: bool) -> Checkpoint:
        name, position, state, prefix = new_id(), shard.position, self._journal.state, f"{shard.number:02x}"
        batches = sorted((one for key, one in state.batches.items() if key[:2] == prefix), key=lambda one: one.project)
        rejected = sorted(state.rejected([shard.number]), key=lambda one: one.project)
        count, through = 0, position
        for parts in itertools.chain(map(checkpoints.parts, _slices(batches)), [checkpoints.rejections(rejected)]):
            copied: list[Part] = list(parts)
            at, read, last = time.time(), shard.position, shard.unconfirmed[-1] if shard.unconfirmed else None
            await self._journal.flush(shard.number)
            if shard.closed:
                raise InfrastructureError(f"shard {shard.number} has changed hands")
            through = last.stored.result() if last else read
            for part in copied:
                part.at, part.seen = at, (read, through)
                await self._shelf.put(shard.number, name, part)
            count += len(copied)
        return Checkpoint(
            id=name,
            position=position,
            through=through,
            epoch=shard.epoch,
            at=time.time(),
            parts=count,
            landmark=landmark,
        )

    async def _trim_events(self, kept: StreamState) -> None:
        oldest, first, cut = time.time() - self._seconds, kept.last_seq - self._events_kept(kept), kept.last_seq - 1
        for number in range(SHARDS):
            landmarks = [one for one in (await self._shelf.index(number))[0] if one.landmark]
            cut = min(
                cut, max((one.position for one in landmarks if one.at <= oldest or one.through <= first), default=0)
            )
            if cut < kept.first_seq:
                return
        patience = ABANDONED_WHEN_FULL if kept.bytes > 2 * self._bytes else ABANDONED_AFTER
        await trim(self._stream, streams.EVENTS, kept.first_seq, cut, patience)

    async def _trim_requests(self) -> None:
        """A request is acknowledged once the event log has the decision. The last stays: see `streams`."""
        kept = (await self._stream.stream_info(streams.REQUESTS)).state
        if kept.messages > 1 and kept.consumer_count:
            await trim(self._stream, streams.REQUESTS, kept.first_seq, kept.last_seq - 1, ABANDONED_AFTER, STEP)


async def trim(stream: JetStreamContext, name: str, first: int, cut: int, patience: float, step: int = 2**63) -> None:
    """Delete from `first` to `cut`, but for what a durable consumer has had to do for less than `patience` seconds."""
    offset, abandoned = 0, time.time() - patience
    while consumers := await stream.consumers_info(name, offset):
        offset += len(consumers)
        for one in consumers:
            if name == streams.EVENTS and not (one.num_pending or one.num_ack_pending):
                continue  # an idle or retired node stays far behind, and a search from there would read the whole log
            place = one.ack_floor if one.num_ack_pending else one.delivered
            if one.config.durable_name and (done := place.stream_seq if place else 0) < cut >= first:
                needed = await next_message(stream, name, one.config.filter_subject or ">", done + 1)
                if needed and needed.seq and not (needed.time and needed.time.timestamp() < abandoned):
                    cut = min(cut, needed.seq - 1)
    for start in range(max(1, first), cut + 1, step):
        await stream.purge_stream(name, seq=min(start + step, cut + 1))
