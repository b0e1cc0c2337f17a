"""Placement on the bus."""

import asyncio
import random
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from nats.aio.msg import Msg

from dsec_common import broker, metrics, service
from dsec_common.settings import Settings
from dsec_placement.fleet import HEALTHY_FOR, Fleet
from dsec_schemas import subjects, wire
from dsec_schemas.fields import new_id
from dsec_schemas.nodes import Heartbeat, Place, Placements

ROLL_CALL_WAIT = 0.2
"""Until the nodes have answered, "no node could ever serve this" might be wrong."""


@asynccontextmanager
async def serve(settings: Settings) -> AsyncIterator[None]:
    fleet = Fleet(new_id(), random.Random(), settings.node_timeout)
    informed = asyncio.Event()

    def nodes() -> dict[str, int]:
        silences = [time.monotonic() - node.heard for node in fleet.nodes.values()]
        healthy = sum(seconds < HEALTHY_FOR for seconds in silences)
        return {"healthy": healthy, "silent": sum(HEALTHY_FOR <= one < settings.node_timeout for one in silences)}

    metrics.gauges("nodes", "Nodes that are not yet lost, by whether their heartbeats arrive.", "state", nodes)

    async def hear(message: Msg) -> None:
        fleet.hear(wire.decode(Heartbeat, message.data), time.monotonic())

    async def place(message: Msg) -> Placements:
        await informed.wait()
        request = wire.decode(Place, message.data)
        return Placements(answers=[fleet.place(ask, time.monotonic(), request.reserved) for ask in request.asks])

    bus = await broker.connect(settings)
    bus.listen(subjects.heartbeat("*"), hear)
    bus.serve(subjects.place("*"), place, queue="placement")
    await bus.start()
    await bus.nats.publish(subjects.ROLL_CALL)
    await asyncio.sleep(ROLL_CALL_WAIT)
    informed.set()
    yield


service.run(serve)
