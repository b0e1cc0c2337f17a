"""Appending to the event log."""

import asyncio
import logging

from nats.aio.client import Client
from nats.errors import Error

from dsec_schemas import wire
from dsec_schemas.events import Event

log = logging.getLogger(__name__)


async def append(nats: Client, event: Event, *, patient: bool = True) -> int:
    """Returns the event's sequence number once JetStream has it.

    A `patient` writer tries for ever, and may so write an event twice, which the fold allows.
    """
    payload = wire.encode(event)
    while True:
        try:
            return (await nats.jetstream().publish(event.subject, payload, timeout=3)).seq
        except (TimeoutError, Error) as error:
            if not patient:
                raise
            log.warning("appending %s: %r", event.subject, error)
            await asyncio.sleep(0.2)
