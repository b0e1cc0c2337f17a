"""Unmounting layers that no sandbox uses: those that gc has dropped, and the oldest of too many."""

import asyncio
import contextlib
import time

from nats.aio.client import Client

from dsec_imagefs.chores import layers_in_use
from dsec_imagefs.log import Log
from dsec_imagefs.mounts import Mounts
from dsec_schemas.errors import Error

_IDLE_MOUNTS = 512
_INTERVAL = 30


async def tidy(bus: Client, log: Log, mounts: Mounts) -> None:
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
