"""A node's metrics. Keepers come and go, so they have no port: a scrape of the agent asks them over the bus."""

import asyncio
from collections.abc import Callable, Iterable

from nats.aio.client import Client

from dsec_common import bus, metrics
from dsec_schemas import subjects, wire
from dsec_schemas.nodes import Heartbeat

PATIENCE = 3


class Figures(wire.Message):
    """A keeper's answer to `metrics`."""

    families: list[metrics.Family]


def own() -> Figures:
    return Figures(families=metrics.snapshot())


def of_node(nats: Client, heartbeat: Callable[[], Heartbeat]) -> None:
    """Have each scrape show the agent's latest heartbeat, and its keepers' figures."""

    async def of_keeper(node: str, keeper: int) -> list[metrics.Family]:
        try:
            asked = await bus.ask(nats, subjects.keeper(node, keeper, "metrics"), wire.Empty(), Figures, PATIENCE)
        except bus.Unanswered:
            asked = Figures(families=[])
        up = metrics.Family("dsec_keeper_up", "gauge", "1 if the keeper answered.", [("", {}, bool(asked.families))])
        return [family.labelled(keeper=str(keeper)) for family in (up, *asked.families)]

    async def of_keepers() -> Iterable[metrics.Family]:
        beat = heartbeat()
        parts = await asyncio.gather(*(of_keeper(beat.node, keeper) for keeper in beat.keepers))
        return [family for part in parts for family in part]

    metrics.include(of_keepers)
    metrics.gauge("node_sandboxes", "Sandboxes that the node holds or starts.", lambda: heartbeat().sandboxes)
    metrics.gauge("node_capacity", "The most sandboxes that it holds.", lambda: heartbeat().capacity)
    metrics.gauge("node_room", "How many more it would take now.", lambda: heartbeat().room)
    metrics.gauge("node_memory_bytes", "Its sandboxes' memory, without page cache.", lambda: heartbeat().usage.memory)
    metrics.gauge("node_memory_budget_bytes", "The limit on that.", lambda: heartbeat().largest.memory)
    metrics.gauges(
        "node_pressure_ratio",
        "The share of the last ten seconds in which a sandbox's process waited.",
        "resource",
        lambda: {name: getattr(heartbeat().usage, f"{name}_pressure") / 100 for name in ("cpu", "memory", "io")},
    )
