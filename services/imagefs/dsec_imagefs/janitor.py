"""Tidying up unasked: mounts that no sandbox uses, and the images of removed projects."""

import asyncio
import contextlib
import time

from nats.aio.client import Client

from dsec_common.service import background
from dsec_imagefs import events
from dsec_imagefs.chores import Chores, layers_in_use
from dsec_imagefs.log import Log
from dsec_imagefs.mounts import Mounts
from dsec_schemas.errors import Error
from dsec_schemas.images import Progress
from dsec_schemas.projects import Table

_IDLE_MOUNTS = 512
_INTERVAL = 30
_REMOVALS, _LEFTOVERS = 1, 600
"""Seconds between looks for removed projects, and between attempts on layers that were still held or in use."""


async def clear_removed(log: Log, table: Table, chores: Chores) -> None:
    """Every node does this; the catalog's order makes that harmless."""
    due: dict[str, float] = {}

    async def clear(name: str) -> None:
        project = log.catalog.projects[name]
        with contextlib.suppress(Error):  # next time
            for tag in list(project.tags):
                await log.append(name, events.Untagged(name=tag))
            if project.unneeded(time.time()):
                await chores.collect(name, Progress(done=False))

    while True:
        await asyncio.sleep(_REMOVALS)
        for name in table.removed & log.catalog.projects.keys():
            if log.catalog.projects[name].layers and due.get(name, 0) < time.monotonic():
                due[name] = time.monotonic() + _LEFTOVERS
                background(clear(name))


async def tidy(bus: Client, log: Log, mounts: Mounts) -> None:
    """Unmounts the layers that gc has dropped, and the oldest of too many."""
    while True:
        await asyncio.sleep(_INTERVAL)
        with contextlib.suppress(Error):  # next time
            catalog = await log.current()
            for digest in mounts.used.keys() - catalog.layers.keys():
                mounts.unmount(digest)
            if len(mounts.used) > _IDLE_MOUNTS:
                busy = await layers_in_use(bus)
                mounts.used.update(dict.fromkeys(busy & mounts.used.keys(), now := time.monotonic()))
                idle = sorted((at, digest) for digest, at in mounts.used.items() if at < now - _INTERVAL)
                for _, digest in idle[:-_IDLE_MOUNTS]:
                    mounts.unmount(digest)
