"""Appending to JetStream, and looking things up there."""

import asyncio
import logging
import math
import time

import orjson
from nats.aio.client import Client
from nats.js import JetStreamContext
from nats.js.api import RawStreamMsg
from nats.js.errors import NotFoundError

from dsec_common.bus import Unanswered, send
from dsec_schemas import streams, wire
from dsec_schemas.errors import InfrastructureError
from dsec_schemas.events import Claimed, Event

log = logging.getLogger(__name__)


async def store(nats: Client, subject: str, payload: bytes, patience: float) -> int:
    """Returns the message's sequence number once a stream has it.

    It tries again for `patience` seconds, and may so write a message twice, which every reader allows for.
    """
    deadline = time.monotonic() + patience
    while True:
        try:
            answer = orjson.loads(await send(nats, subject, payload, 3))
            if "error" not in answer:
                return int(answer["seq"])
            cause = answer["error"]["description"]
        except Unanswered as error:
            cause = str(error)
        if time.monotonic() >= deadline:
            raise InfrastructureError(f"JetStream did not store a message on {subject}: {cause}")
        log.warning("storing %s: %s", subject, cause)
        await asyncio.sleep(0.2)


async def append(nats: Client, event: Event, patience: float = math.inf) -> int:
    return await store(nats, event.subject, wire.encode(event), patience)


async def next_message(stream: JetStreamContext, name: str, subject: str, first: int) -> RawStreamMsg | None:
    """From the stream's leader: another server may be behind."""
    try:
        return await stream.get_msg(name, first, subject, next=True)
    except NotFoundError:
        return None


async def end_of_epoch(stream: JetStreamContext, shard: int, epoch: int) -> float:
    """The sequence number of the next claim, if there is one. The fold ignores what an epoch writes after that."""
    subject = Claimed.of(shard).subject
    try:  # this is one look-up, where finding that there is no next one is a walk through the log
        if (await stream.get_last_msg(streams.EVENTS, subject)).seq == epoch:
            return math.inf
    except NotFoundError:
        return math.inf
    claim = await next_message(stream, streams.EVENTS, subject, epoch + 1)
    return claim.seq if claim and claim.seq else math.inf
