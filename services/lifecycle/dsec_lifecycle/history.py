"""Pages of the event log and of trajectories, for clients, who have no rights on JetStream itself."""

import asyncio
import contextlib
import itertools
import math
from datetime import UTC, datetime
from typing import Any

import orjson
from nats.aio.msg import Msg
from nats.js.api import AckPolicy, ConsumerConfig, DeliverPolicy, RawStreamMsg, StreamState

from dsec_common.bus import Away
from dsec_common.event_log import end_of_epoch, next_message
from dsec_lifecycle.journal import Journal
from dsec_schemas import streams, subjects, wire
from dsec_schemas.checkpoints import Checkpoint
from dsec_schemas.errors import InfrastructureError, InvalidRequest, NotFound
from dsec_schemas.events import Cursor, EventPage, ReadEvents, Trimmed, concerns, parse
from dsec_schemas.fields import new_id
from dsec_schemas.sandboxes import LONG_POLL, PAGE, SHARDS, shard_named
from dsec_schemas.trajectories import ReadSteps, StepPage

PARTS_IN_A_PAGE = 50


def _shown(payload: bytes, sequence: int) -> dict[str, Any]:
    event: dict[str, Any] = {"sequence": sequence, **orjson.loads(payload)}
    if "spec" in event:  # a variable may hold a secret
        event["spec"] |= {name: dict.fromkeys(event["spec"][name], "...") for name in ("env", "secrets")}
    if root := event.get("root"):
        root["config"]["env"] = dict.fromkeys(root["config"]["env"], "...")
    return event


class History:
    """A trimmed log is read as `Trimmed`, a `Summary` of each batch in the oldest checkpoints, and the events since."""

    def __init__(self, journal: Journal) -> None:
        self._journal, self._stream = journal, journal.stream
        self._found: tuple[int, list[Checkpoint]] = 1, []

    async def _bases(self, first: int) -> list[Checkpoint]:
        """Each shard's oldest landmark that a log from `first` on continues. None, if it is whole."""
        if first <= 1:
            return []
        if self._found[0] != first:
            bases = []
            for checkpoints, _ in await asyncio.gather(*map(self._journal.shelf.index, range(SHARDS))):
                if not (usable := [one for one in checkpoints if one.landmark and one.position + 1 >= first]):
                    raise InfrastructureError("the event log has been trimmed past its checkpoints")
                bases.append(usable[0])
            self._found = first, bases
        return self._found[1]

    async def read(self, project: str, request: ReadEvents) -> EventPage:
        kept = (await self._stream.stream_info(streams.EVENTS)).state
        if request.after < 0:
            return EventPage(items=[], next=kept.last_seq, more=False)
        page = await self._page(project, request, kept)
        if (await self._stream.stream_info(streams.EVENTS)).state.first_seq > max(kept.first_seq, request.after + 1):
            raise Away("the log was trimmed while it was being read")
        return page

    async def _page(self, project: str, request: ReadEvents, kept: StreamState) -> EventPage:
        cursor = None
        if bases := await self._bases(kept.first_seq):
            start = Trimmed(project=project, at=max(one.at for one in bases), through=max(one.through for one in bases))
            if request.after >= start.through or (not request.after and (request.since or 0) > start.at):
                pass
            elif not (request.after or request.cursor):
                items = [_shown(wire.encode(start), 0)]
                return EventPage(items=items, next=0, more=True, cursor=Cursor(through=start.through))
            elif not (cursor := request.cursor) or cursor.through != start.through:
                raise NotFound(
                    f"the events up to {start.through} have expired, and those after {request.after} were asked for"
                )
            elif cursor.shard < SHARDS:
                return await self._summaries(project, request, cursor, bases)
        page = await self._events(project, request, kept.last_seq, bases)
        page.cursor = cursor
        return page

    def _may_hold(self, base: Checkpoint, shard: int, request: ReadEvents) -> bool:
        if not request.sandbox:
            return not request.node and request.type in (None, "summary")
        known = self._journal.state.sandboxes.get(request.sandbox)
        return shard == shard_named(request.sandbox) and not (known and known.batch.created_at > base.at + 60)

    async def _summaries(self, project: str, request: ReadEvents, at: Cursor, bases: list[Checkpoint]) -> EventPage:
        page = EventPage(items=[], next=0, more=True, cursor=at)
        batch, size, parts = request.sandbox and request.sandbox.partition("-")[0], 0, 0
        while at.shard < SHARDS:
            if self._may_hold(base := bases[at.shard], at.shard, request):
                async for at.part, part in self._journal.shelf.parts(project, at.shard, base.id, at.part):  # noqa: B020
                    if (parts := parts + 1) > PARTS_IN_A_PAGE:
                        return page
                    part.records = [row for row in part.records if batch in (None, row[3]["id"])]
                    for summary in itertools.islice(part.summaries(), at.record, None):
                        if (size := size + len(data := wire.encode(summary)) + 32) > wire.CHUNK and page.items:
                            return page
                        page.items.append(_shown(data, 0))
                        at.record += 1
                    at.record = 0
            at.shard, at.part = at.shard + 1, 1
        return page

    async def _fetch(self, subject: str, request: ReadEvents) -> tuple[list[Msg], int]:
        """Some messages, and the sequence number that they come after."""
        name = f"page-{new_id()}"
        config = ConsumerConfig(
            name=name,
            filter_subject=subject,
            deliver_policy=DeliverPolicy.BY_START_SEQUENCE,
            opt_start_seq=request.after + 1,
            ack_policy=AckPolicy.EXPLICIT,
            inactive_threshold=10,
            mem_storage=True,
        )
        if request.since and not request.after and not request.cursor:
            start = datetime.fromtimestamp(request.since, UTC)
            config = config.evolve(deliver_policy=DeliverPolicy.BY_START_TIME, opt_start_seq=None, opt_start_time=start)
        made = await self._stream.add_consumer(streams.EVENTS, config)
        after = max(request.after, made.delivered.stream_seq if made.delivered else 0)
        reader = await self._stream.pull_subscribe_bind(name, streams.EVENTS)
        try:
            if made.num_pending:
                return await reader.fetch(min(made.num_pending, PAGE)), after
            if request.follow:
                with contextlib.suppress(TimeoutError):
                    return await reader.fetch(1, LONG_POLL), after
            return [], after
        finally:
            await reader.unsubscribe()
            await self._stream.delete_consumer(streams.EVENTS, name)

    async def _events(self, project: str, request: ReadEvents, end: int, bases: list[Checkpoint]) -> EventPage:
        if end <= (after := request.after) and not request.follow:
            return EventPage(items=[], next=after, more=False)
        only = shard_named(request.sandbox or "")
        subject = subjects.event(project, "*" if only is None else only, "*", request.node or "*", request.type or "*")
        messages, after = await self._fetch(subject, request)
        items: list[dict[str, Any]] = []
        size = 0
        epoch_ends: dict[int | None, float] = {None: math.inf}
        for message in messages:
            if (size := size + len(message.data) + 32) > wire.CHUNK and items:
                return EventPage(items=items, next=after, more=True)
            after = message.metadata.sequence.stream
            try:
                event = _shown(wire.encode(parse(message.data)), after)
                shard, epoch = int(message.subject.split(".")[3]), event.get("epoch")
                if bases and (after <= bases[shard].position or (epoch and epoch < bases[shard].epoch)):
                    continue
                wanted = request.sandbox is None or concerns(event, request.sandbox)
            except (ValueError, LookupError, InvalidRequest):  # the fold skips it too
                continue
            if wanted and epoch not in epoch_ends:
                epoch_ends[epoch] = await end_of_epoch(self._stream, shard, epoch or 0)
            if wanted and after < epoch_ends[epoch]:  # clients see no claims, so their fold could not tell
                items.append(event)
        following = await next_message(self._stream, streams.EVENTS, subject, after + 1)
        more = bool(following and following.seq and following.seq <= end)
        return EventPage(items=items, next=after if more else max(after, end), more=more)


async def _next(journal: Journal, subject: str, first: int) -> RawStreamMsg | None:
    return await next_message(journal.stream, streams.TRAJECTORIES, subject, first)


async def read_steps(journal: Journal, project: str, request: ReadSteps) -> tuple[StepPage, bytes]:
    subject, after = subjects.trajectory(project, request.sandbox, "step"), request.sequence
    steps: list[bytes] = []
    size = 0
    while message := await _next(journal, subject, after + 1):
        assert message.data and message.seq
        if (size := size + len(message.data)) > wire.CHUNK or len(steps) == PAGE:
            break
        steps.append(message.data)
        after = message.seq
    return StepPage(sizes=[len(step) for step in steps], next=after if message else None), b"".join(steps)


async def read_blob(journal: Journal, project: str, request: ReadSteps) -> tuple[wire.Empty, bytes]:
    message = await _next(journal, subjects.trajectory(project, request.sandbox, "blob"), max(1, request.sequence))
    if not message or message.seq != request.sequence:
        raise NotFound(f"a part of the trajectory of {request.sandbox} has expired")
    return wire.Empty(), message.data or b""
