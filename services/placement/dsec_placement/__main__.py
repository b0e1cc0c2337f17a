"""Placement on the bus."""

import asyncio
import random
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from nats.aio.msg import Msg
from pydantic import Field
from pydantic_settings import BaseSettings, SettingsConfigDict

from dsec_common import broker, metrics, projects, service
from dsec_common.settings import Settings
from dsec_placement.fleet import HEALTHY_FOR, OVERFLOW_ABOVE, Fleet
from dsec_schemas import subjects, wire
from dsec_schemas.fields import new_id
from dsec_schemas.nodes import Heartbeat, Nodes, Place, Placed, Placements, Relocate

ROLL_CALL_WAIT = 0.2
"""Until the nodes have answered, the first to do so would get all the work."""


class PlacementSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="DSEC_")

    overflow_above: float = Field(OVERFLOW_ABOVE, ge=0, le=1)
    """The share of what the other nodes can hold at which work spills to overflow nodes."""


@asynccontextmanager
async def serve(settings: Settings) -> AsyncIterator[None]:
    fleet = Fleet(new_id(), random.Random(), settings.node_timeout, PlacementSettings().overflow_above)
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

    async def relocate(message: Msg) -> Placed:
        await informed.wait()
        request, table = wire.decode(Relocate, message.data), await followed.current()
        request.ask.projects = table.lineage(request.project)
        return fleet.place(request.ask, time.monotonic(), table.reserved)

    async def list_nodes(_: Msg) -> Nodes:
        await informed.wait()
        now = time.monotonic()
        return Nodes(items=sorted((node.info(now) for node in fleet.known(now)), key=lambda node: node.name))

    bus = await broker.connect(settings)
    followed = await projects.follow(bus.nats, settings)
    bus.serve(subjects.RELOCATE, relocate, queue="placement")
    bus.serve(subjects.nodes(subjects.NO_NODE, "list"), list_nodes, queue="placement")
    bus.listen(subjects.heartbeat("*"), hear)
    bus.serve(subjects.place("*"), place, queue="placement")
    await bus.start()
    fleet.doubt(time.monotonic())  # an agent may be restarting
    await bus.nats.publish(subjects.ROLL_CALL)
    await asyncio.sleep(ROLL_CALL_WAIT)
    informed.set()
    yield


service.run(serve)
