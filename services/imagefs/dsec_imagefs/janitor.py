"""Tidying up unasked: mounts that no sandbox uses, and the images of removed projects."""

import asyncio
import contextlib
import time

from nats.aio.client import Client

from dsec_imagefs import events
from dsec_imagefs.chores import Chores, layers_in_use
from dsec_imagefs.log import Log
from dsec_imagefs.mounts import Mounts
from dsec_schemas.errors import Error
from dsec_schemas.images import Progress
from dsec_schemas.projects import Table

_IDLE_MOUNTS = 512
_INTERVAL = 30


async def clear_removed(log: Log, table: Table, chores: Chores) -> None:
    """Every node does this; the catalog's order makes that harmless."""
    while True:
        await asyncio.sleep(_INTERVAL / 10)
        for name in table.removed & log.catalog.projects.keys():
            with contextlib.suppress(Error):  # next time
                project = log.catalog.projects[name]
                for tag in list(project.tags):
                    await log.append(name, events.Untagged(name=tag))
                if project.unneeded(time.time()):
                    await chores.collect(name, Progress(done=False))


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
