"""Appending to JetStream."""

import asyncio
import logging
import math
import time

import orjson
from nats.aio.client import Client

from dsec_common.bus import Unanswered, send
from dsec_schemas import wire
from dsec_schemas.errors import InfrastructureError
from dsec_schemas.events import Event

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
