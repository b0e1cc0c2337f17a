"""Lifecycle on the bus."""

import asyncio
import gc
import math
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from nats.aio.client import Client

from dsec_common import bus, projects, service
from dsec_common.declaring import declare, until_the_bus_answers
from dsec_common.settings import Settings
from dsec_lifecycle import figures
from dsec_lifecycle.admission import Admission
from dsec_lifecycle.holdings import Holdings
from dsec_lifecycle.journal import Journal
from dsec_lifecycle.overview import Overviews
from dsec_lifecycle.parents import Parents
from dsec_lifecycle.peers import Peers
from dsec_lifecycle.queries import Queries
from dsec_lifecycle.retention import Retention
from dsec_lifecycle.roots import Roots
from dsec_lifecycle.routing import Router
from dsec_lifecycle.scheduler import Scheduler
from dsec_lifecycle.tenancy import Tenancy
from dsec_lifecycle.upkeep import Upkeep
from dsec_lifecycle.waits import note_waits
from dsec_schemas import streams, subjects
from dsec_schemas.fields import GIB

FULL_COLLECTION = 600
"""Seconds. One walks every record, so none is left to happen in the middle of a burst."""
FROZEN = 1_000_000
"""More objects than the libraries have: so many are records that were restored at the start, and must not stay."""


async def _declare(nats: Client, settings: Settings) -> None:
    size = settings.trajectory_size or min(50 * GIB, shutil.disk_usage(settings.home).free // 4)
    for config in streams.configs(size):
        known = (await declare(nats, settings, config)).config.max_bytes or 0
        if config.max_bytes and not math.isclose(known, size, rel_tol=0 if settings.trajectory_size else 0.1):
            await until_the_bus_answers(nats.jetstream().update_stream)(config, num_replicas=settings.stream_replicas)


async def _collect() -> None:
    gc.set_threshold(5000, 10, 2**30)
    while True:
        await asyncio.sleep(FULL_COLLECTION)
        if gc.get_freeze_count() > FROZEN:
            gc.unfreeze()
        gc.collect()


@asynccontextmanager
async def serve(settings: Settings) -> AsyncIterator[None]:
    service.background(_collect())
    nats = await bus.connect(settings)
    followed, _ = await asyncio.gather(projects.follow(nats, settings), _declare(nats, settings))
    journal = Journal(nats, settings.replicated)
    peers = Peers(journal, settings.replicated)
    holdings, parents = Holdings(journal, peers, followed.table), Parents(journal, peers)
    await (roots := Roots(nats, settings.stream_replicas)).open()
    scheduler = Scheduler(nats, journal, followed.table, holdings, parents, roots)
    admission = Admission(journal, scheduler, Tenancy(followed, journal, scheduler), holdings, parents)
    upkeep = Upkeep(nats, journal, scheduler, settings)
    overviews = Overviews(journal.state, scheduler.reason, upkeep.beats)
    router = Router(journal, peers, admission, Queries(journal, scheduler, admission), overviews, upkeep)
    figures.count(journal)
    for part in (journal, router, scheduler, upkeep, overviews, Retention(journal, settings)):
        service.background(part.run(), vital=True)
    service.background(note_waits(journal, scheduler), vital=True)
    await nats.subscribe(subjects.heartbeat("*"), cb=upkeep.hear)
    await nats.subscribe(subjects.cache_reads("*"), cb=overviews.hear_reads)
    await peers.open()
    await router.serve(subjects.held("lifecycle"), holdings.report)
    await router.open()
    await nats.publish(subjects.ROLL_CALL)
    await nats.flush()
    yield


service.run(serve)
