"""How often the node's cache has the chunk that a sandbox reads. What the kernel has cached never gets this far."""

import asyncio

from nats.aio.client import Client

from dsec_common import metrics
from dsec_schemas import subjects, wire
from dsec_schemas.overview import CacheReads

INTERVAL = 1.0
READS = metrics.Counter("layer_cache_reads", "Chunks that sandboxes have read.", "result")
WAITED = metrics.Counter("layer_cache_wait_seconds", "Time that misses have waited for the store.")


def _totals() -> tuple[float, float, float]:
    return READS.values.get(("hit",), 0), READS.values.get(("miss",), 0), WAITED.values[()]


async def report(bus: Client, node: str) -> None:
    """Tell lifecycle, for the overview."""
    told = _totals()
    while True:
        await asyncio.sleep(INTERVAL)
        if bus.is_connected and (now := _totals()) != told:
            hits, misses, waited = (new - old for new, old in zip(now, told, strict=True))
            reads, told = CacheReads(hits=int(hits), misses=int(misses), waited=waited), now
            await bus.publish(subjects.cache_reads(node), wire.encode(reads))
