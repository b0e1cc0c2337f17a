"""Lifecycle's orders to this node, without those that the fold ignores.

A replica may write orders after another has claimed its shard. Obeyed, they would start a sandbox a second time, so
each costs a look at the claims. A lone replica is replaced only by itself, and only its late orders need that look.
"""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

import nats.errors
import orjson
from nats.aio.client import Client
from nats.aio.msg import Msg

from dsec_common import consumer
from dsec_common.event_log import end_of_epoch
from dsec_schemas import streams, subjects
from dsec_schemas.sandboxes import shard_of

log = logging.getLogger(__name__)
LATE = 0.4
"""Seconds from its writing to its storing: less than a replica takes to give a shard up. Either clock may be ahead."""
RETIRED_AFTER = 30 * 86400
"""The bus deletes the consumer of a node that has been away for so long."""


async def follow(bus: Client, node: str, obey: Callable[[Msg], Awaitable[None]], **options: Any) -> None:
    """`options` are for its consumer."""
    stream, work = bus.jetstream(), consumer.acknowledging(obey)

    async def void(message: Msg) -> bool:
        try:
            order, stored = orjson.loads(message.data), message.metadata
            if not order.get("rivals") and abs(stored.timestamp.timestamp() - order["at"]) < LATE:
                return False
            shard, epoch = shard_of(order["batch"]), int(order["epoch"])
        except (ValueError, LookupError, TypeError, AttributeError):  # `obey` says what is wrong with it
            return False
        return await end_of_epoch(stream, shard, epoch) < stored.sequence.stream

    async def receive(message: Msg) -> None:
        """One at a time, which keeps the log's order."""
        try:
            if await void(message):
                log.warning("ignoring an order on %s, whose writer had been replaced", message.subject)
                return await message.ack()
        except (nats.errors.Error, TimeoutError):
            return await consumer.postpone(message)
        return await work(message)

    subject = subjects.event("*", "*", "lifecycle", node, "*")
    config = consumer.config().evolve(**{"inactive_threshold": RETIRED_AFTER} | options)
    await stream.subscribe(subject, f"node-{node}", receive, stream=streams.EVENTS, config=config, manual_ack=True)
