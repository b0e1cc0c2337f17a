"""Working through a durable JetStream consumer. A message comes again until its handler has finished."""

import logging
from collections.abc import Awaitable, Callable

from nats.aio.msg import Msg
from nats.js.api import ConsumerConfig

from dsec_common.bus import Away
from dsec_common.service import background
from dsec_schemas.errors import InvalidRequest

log = logging.getLogger(__name__)


def config() -> ConsumerConfig:
    return ConsumerConfig(ack_wait=3, max_ack_pending=4096)


async def postpone(message: Msg) -> None:
    await message.nak(delay=0.25)


def acknowledging(handler: Callable[[Msg], Awaitable[None]]) -> Callable[[Msg], Awaitable[None]]:
    """A subscription's callback. Handlers begin in order and run side by side."""
    under_way: set[int] = set()

    async def handle(message: Msg, sequence: int) -> None:
        try:
            await handler(message)
        except Away:
            return await postpone(message)
        except (InvalidRequest, ValueError) as error:
            log.error("dropping message %d on %s, which cannot be read: %s", sequence, message.subject, error)
        finally:
            under_way.discard(sequence)
        return await message.ack()

    async def receive(message: Msg) -> None:
        if (sequence := message.metadata.sequence.stream) not in under_way:
            under_way.add(sequence)
            background(handle(message, sequence))

    return receive
