"""`lifecycle.top`: usage by node, job and sandbox. Nothing is measured until somebody asks."""

import asyncio
from collections.abc import Mapping

from nats.aio.client import Client

from dsec_common import bus
from dsec_schemas import subjects
from dsec_schemas.nodes import Heartbeat
from dsec_schemas.usage import NodeUsage, Survey, Top


async def survey(nats: Client, beats: Mapping[str, Heartbeat], request: Survey) -> Top:
    """A keeper that does not answer is left out."""
    top, asks = Top(), []
    for node, beat in beats.items():
        usage = beat.usage.model_copy(update={"sandboxes": beat.sandboxes})
        top.nodes[node] = NodeUsage(
            usage=usage, memory_budget=beat.largest.memory, room=beat.room, nearest_limit=beat.nearest_limit
        )
        asks += [
            (node, bus.ask(nats, subjects.keeper(node, keeper, "top"), request, Top, 4)) for keeper in beat.keepers
        ]
    parts = await asyncio.gather(*(ask for _, ask in asks), return_exceptions=True)
    for (node, _), part in zip(asks, parts, strict=True):
        if isinstance(part, Top):
            top.busiest |= part.busiest
            for job, usage in part.jobs.items():
                top.add(job, usage)
                top.nodes[node].usage.disk += usage.disk
    top.trim()
    return top
