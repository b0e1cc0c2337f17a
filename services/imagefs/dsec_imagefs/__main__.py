"""The imagefs service: one on each node."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor

from pydantic import ValidationError

from dsec_common import bus as buses, projects, service
from dsec_common.settings import Settings
from dsec_imagefs import events, janitor, reads
from dsec_imagefs.api import Api
from dsec_imagefs.cache import Cache
from dsec_imagefs.chores import Chores
from dsec_imagefs.fetcher import Fetcher
from dsec_imagefs.first_use import FirstUse
from dsec_imagefs.library import Library
from dsec_imagefs.log import Log
from dsec_imagefs.mounts import Mounts
from dsec_imagefs.readahead import ReadAhead
from dsec_imagefs.remote import Remote
from dsec_imagefs.resolver import Resolver
from dsec_imagefs.settings import ImageSettings
from dsec_imagefs.storage import Storage
from dsec_imagefs.stores import open_store
from dsec_schemas.errors import Error
from dsec_schemas.nodes import OVERFLOW
from dsec_schemas.subjects import SYSTEM, held


@contextlib.asynccontextmanager
async def imagefs(_: Settings) -> AsyncIterator[None]:
    try:
        settings = ImageSettings()
        store = open_store(settings.store)
    except ValidationError as error:
        sys.exit("; ".join(f"DSEC_{item['loc'][0]}".upper() + f": {item['msg']}" for item in error.errors()))
    except (Error, OSError) as error:
        sys.exit(f"cannot use the layer store: {error}")
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(32))
    bus = await buses.connect(settings)
    log = Log(bus)
    await log.open(settings)
    await log.append(SYSTEM, events.Joined(node=settings.node))

    cache = Cache(settings.cache_dir, settings.cache_size)
    service.background(asyncio.to_thread(cache.scan))
    overflow = OVERFLOW in settings.node_labels
    remote = Remote(store, log, settings.store_timeout, copy=overflow)
    fetcher = Fetcher(log, remote, cache)
    mounts = Mounts(settings, fetcher, ReadAhead(log, fetcher))
    await mounts.start()

    followed = await projects.follow(bus, settings)
    storage = Storage(log, followed)
    await buses.serve(bus, held("imagefs"), storage.held, "imagefs")
    library = Library(settings, log, remote, fetcher, storage)
    first_use = FirstUse(settings.node, log, library)
    resolver = Resolver(log, fetcher, library, first_use)
    chores = Chores(bus, log, remote, fetcher, resolver)
    await Api(settings.node, log, fetcher, library, resolver, mounts, chores, first_use, overflow).listen(bus)
    service.background(janitor.tidy(bus, log, mounts), vital=True)
    if not overflow:
        service.background(log.keep_short(), vital=True)
        service.background(janitor.clear_removed(log, followed.table, chores), vital=True)
    service.background(reads.report(bus, settings.node))
    await bus.flush()
    try:
        yield  # the FUSE process and the mounts stay, for the next fetcher
    finally:
        await bus.close()


if __name__ == "__main__":
    service.run(imagefs)
