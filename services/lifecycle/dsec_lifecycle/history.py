"""Pages of the event log and of trajectories, for clients, who have no rights on JetStream itself."""

import math
import re
from datetime import UTC, datetime
from typing import Any

import orjson
from nats.js.api import AckPolicy, ConsumerConfig, DeliverPolicy, RawStreamMsg
from nats.js.errors import NotFoundError

from dsec_lifecycle.journal import Journal
from dsec_schemas import streams, subjects, wire
from dsec_schemas.errors import NotFound
from dsec_schemas.events import Claimed, EventPage, ReadEvents, concerns
from dsec_schemas.fields import new_id
from dsec_schemas.sandboxes import LONG_POLL, PAGE, shard_of
from dsec_schemas.trajectories import ReadSteps, StepPage


async def read_events(journal: Journal, project: str, request: ReadEvents) -> EventPage:
    await journal.catch_up()
    if (after := request.after) < 0:
        return EventPage(items=[], next=journal.position, more=False)
    if request.follow:
        await journal.moved.until(lambda: journal.position > after, LONG_POLL)
    if (end := journal.position) <= after:
        return EventPage(items=[], next=after, more=False)

    name = f"page-{new_id()}"
    config = ConsumerConfig(
        name=name,
        filter_subject=subjects.event(project, _shard(request.sandbox), "*", request.node or "*", request.type or "*"),
        deliver_policy=DeliverPolicy.BY_START_SEQUENCE,
        opt_start_seq=after + 1,
        ack_policy=AckPolicy.EXPLICIT,
        inactive_threshold=10,
        mem_storage=True,
    )
    if request.since and not after:
        start = datetime.fromtimestamp(request.since, UTC)
        config = config.evolve(deliver_policy=DeliverPolicy.BY_START_TIME, opt_start_seq=None, opt_start_time=start)
    pending = (await journal.stream.add_consumer(streams.EVENTS, config)).num_pending or 0
    reader = await journal.stream.pull_subscribe_bind(name, streams.EVENTS)
    try:
        messages = await reader.fetch(min(pending, PAGE)) if pending else []
    finally:
        await reader.unsubscribe()
        await journal.stream.delete_consumer(streams.EVENTS, name)

    items: list[dict[str, Any]] = []
    size = 0
    epoch_ends: dict[int | None, float] = {None: math.inf}
    for message in messages:
        if (size := size + len(message.data) + 32) > wire.CHUNK and items:
            return EventPage(items=items, next=after, more=True)
        after = message.metadata.sequence.stream
        event = orjson.loads(message.data)
        if (epoch := event.get("epoch")) not in epoch_ends:
            epoch_ends[epoch] = await _end_of_epoch(journal, epoch)
        if after < epoch_ends[epoch] and (request.sandbox is None or concerns(event, request.sandbox)):
            if "spec" in event:  # a variable may hold a secret
                event["spec"] |= {name: dict.fromkeys(event["spec"][name], "...") for name in ("env", "secrets")}
            items.append({"sequence": after, **event})
    more = len(messages) < pending
    return EventPage(items=items, next=after if more else max(after, end), more=more)


async def _end_of_epoch(journal: Journal, epoch: int) -> float:
    """The fold ignores what a process writes after the next claim. Clients see no claims, so that is left out."""
    try:
        claim = await journal.stream.get_msg(streams.EVENTS, epoch + 1, Claimed(shards=[]).subject, next=True)
    except NotFoundError:
        return math.inf
    return claim.seq or math.inf


def _shard(sandbox_id: str | None) -> int | str:
    return shard_of(sandbox_id) if sandbox_id and re.match("[0-9a-f]{2}", sandbox_id) else "*"


async def _next(journal: Journal, subject: str, first: int) -> RawStreamMsg | None:
    try:
        return await journal.stream.get_msg(streams.TRAJECTORIES, first, subject, direct=True, next=True)
    except NotFoundError:
        return None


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
