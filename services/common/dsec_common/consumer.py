"""Working through a durable JetStream consumer. A message comes again until its handler has finished."""

import asyncio
import itertools
import json
import logging
from collections.abc import Awaitable, Callable

from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js.api import ConsumerConfig

from dsec_common.bus import Away
from dsec_common.declaring import until_the_bus_answers
from dsec_common.service import background
from dsec_schemas.errors import InvalidRequest

log = logging.getLogger(__name__)
_BATCH, _PULL_EVERY = 256, 0.5
_PULL = json.dumps({"batch": _BATCH, "expires": round(2.5 * _PULL_EVERY * 1e9)}).encode()


def sequence_of(message: Msg) -> int:
    """In its stream. `metadata` takes ten times as long."""
    parts = message.reply.split(".")
    return int(parts[5]) if len(parts) == 9 else message.metadata.sequence.stream


def config() -> ConsumerConfig:
    return ConsumerConfig(ack_wait=3, max_ack_pending=4096)


async def share(bus: Client, stream: str, name: str, receive: Callable[[Msg], Awaitable[None]]) -> None:
    """Take a part of a stream's messages, beside other processes. Each keeps asking, so a stalled one gets none."""
    # Any purge makes NATS 2.9 forget what a consumer without a filter has yet to acknowledge.
    filtered = config().evolve(durable_name=name, filter_subject="dsec.>")
    await until_the_bus_answers(bus.jetstream(timeout=3).add_consumer)(stream, filtered)
    inbox, received = bus.new_inbox(), itertools.count(1)

    async def pull() -> None:
        if bus.is_connected:
            await bus.publish(f"$JS.API.CONSUMER.MSG.NEXT.{stream}.{name}", _PULL, inbox)

    async def keep_pulling() -> None:
        while True:
            await pull()
            await asyncio.sleep(_PULL_EVERY)

    async def take(message: Msg) -> None:
        if message.reply:  # else the server says that a pull has expired
            if next(received) % (_BATCH // 2) == 0:
                await pull()
            await receive(message)

    await bus.subscribe(inbox, cb=take)
    background(keep_pulling(), vital=True)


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
        if (sequence := sequence_of(message)) not in under_way:
            under_way.add(sequence)
            background(handle(message, sequence))

    return receive
