"""Work that a client starts and then polls: prefetching an image on every node, and gc."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any

from nats.aio.client import Client

from dsec_common import bus as buses
from dsec_imagefs import events
from dsec_imagefs.erofs import round_up
from dsec_imagefs.fetcher import Fetcher
from dsec_imagefs.log import Log
from dsec_imagefs.remote import Remote
from dsec_imagefs.resolver import Resolver
from dsec_imagefs.transfers import Session
from dsec_schemas import subjects, wire
from dsec_schemas.errors import NotFound, QuotaExceeded
from dsec_schemas.fields import Name, new_id
from dsec_schemas.images import Digest, Mount, Progress

GRACE = 3
"""Seconds for a create that resolved a tag just before its removal to be admitted."""
_SWEEP = 5000
_POLL = 0.5


class Fetch(wire.Message):
    """On `node_images(node, "prefetch")`. Ask again until `Progress` is done."""

    id: Name
    layers: list[Digest]


class Running(Session):
    def __init__(self, work: Callable[[Progress], Coroutine[Any, Any, None]]) -> None:
        super().__init__()
        self._progress = Progress(done=False)
        self._task = asyncio.create_task(work(self._progress))

    @property
    def busy(self) -> bool:
        return not self._task.done()

    def close(self) -> None:
        self._task.cancel()

    async def poll(self) -> Progress:
        if (await asyncio.wait([self._task], timeout=_POLL))[0]:
            self._task.result()
            self._progress.done = True
        return self._progress


async def layers_in_use(bus: Client) -> set[str]:
    return set((await buses.ask(bus, subjects.lifecycle(subjects.SYSTEM, "layers"), wire.Empty(), Mount)).layers)


class Chores:
    def __init__(self, bus: Client, log: Log, remote: Remote, fetcher: Fetcher, resolver: Resolver) -> None:
        self._bus, self._log, self._remote, self._fetcher, self._resolver = bus, log, remote, fetcher, resolver

    async def collect(self, project: str, progress: Progress) -> None:
        """Drop the project's layers that no tag, import or sandbox needs, and delete what no layer needs."""
        stored = await self._remote.sizes()  # first: what is written from now on is not at stake
        catalog = await self._log.current()
        self._log.require_whole()
        seen, own = catalog.sequence, catalog.projects[project]
        unneeded = own.unneeded(time.time())
        if unneeded:
            released = max(own.layers[layer].at for layer in unneeded)
            await asyncio.sleep(min(GRACE, released + GRACE - time.time()))
            unneeded -= await layers_in_use(self._bus)
        layers = sorted(unneeded)
        for start in range(0, len(layers) or 1, _SWEEP):
            await self._log.append(project, events.Swept(layers=layers[start : start + _SWEEP], seen=seen))
        self._log.require_whole()
        garbage = catalog.garbage(stored)
        progress.total = sum(stored[key] for key in garbage)
        for key in garbage:
            await self._remote.delete(key)
            progress.bytes += stored[key]

    async def prefetch_everywhere(self, project: str, reference: str, progress: Progress) -> None:
        while isinstance(images := await self._resolver.images(project, [reference]), str):
            pass  # each turn waits for the first use
        request = Fetch(id=new_id(), layers=images[0].layers)
        nodes: dict[str, Progress] = {}

        async def follow(node: str) -> None:
            while not (node in nodes and nodes[node].done):
                try:
                    nodes[node] = await buses.ask(self._bus, subjects.node_images(node, "prefetch"), request, Progress)
                except buses.Unanswered:
                    if node in nodes:
                        raise
                    return  # it has left the cluster
                progress.bytes = sum(state.bytes for state in nodes.values())
                progress.total = sum(state.total or 0 for state in nodes.values())

        await asyncio.gather(*map(follow, self._log.catalog.nodes))

    async def require_reach(self, layers: list[str]) -> None:
        """Raises unless this node's store has every object of these layers."""
        catalog = await self._log.current()
        for layer in filter(None, map(catalog.layers.get, layers)):
            if not all(await asyncio.gather(*map(self._remote.has, (layer.index, *layer.blobs)))):
                raise NotFound(f"its store lacks the layer {layer.digest[:12]}")

    async def prefetch_here(self, layers: list[str], progress: Progress) -> None:
        def fetched(size: int) -> None:
            progress.bytes += size

        indexes = await asyncio.gather(*map(self._fetcher.index, set(layers)))
        sizes = {index.id(number): index.location(number).length for index in indexes for number in range(index.count)}
        needed, limit = sum(map(round_up, sizes.values())), self._fetcher.cache.limit
        if needed > limit:
            raise QuotaExceeded(f"the image needs {needed:,} bytes of a cache of {limit:,} (DSEC_CACHE_SIZE)")
        progress.total = sum(sizes.values())
        for index in indexes:
            await self._fetcher.prefetch(index, range(index.count), fetched)
        progress.bytes = progress.total
