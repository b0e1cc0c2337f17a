"""Lifecycle on the bus."""

import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from dsec_common import broker, projects, service, standby
from dsec_common.settings import Settings
from dsec_lifecycle import figures
from dsec_lifecycle.admission import Admission
from dsec_lifecycle.journal import Journal
from dsec_lifecycle.queries import Queries
from dsec_lifecycle.scheduler import Scheduler
from dsec_lifecycle.tenancy import Tenancy
from dsec_lifecycle.upkeep import Upkeep
from dsec_lifecycle.waits import note_waits
from dsec_schemas import streams, subjects
from dsec_schemas.fields import GIB


@asynccontextmanager
async def serve(settings: Settings) -> AsyncIterator[None]:
    bus = await broker.connect(settings)
    journal = Journal(bus.nats)
    followed = await projects.follow(bus.nats, settings)
    scheduler = Scheduler(bus.nats, journal, followed.table)
    tenancy = Tenancy(followed, journal.state, scheduler)
    admission = Admission(journal, scheduler, tenancy)
    upkeep = Upkeep(bus.nats, journal, scheduler, settings.node_timeout)
    figures.count(journal)
    await journal.open(
        settings.stream_replicas, settings.trajectory_size or min(50 * GIB, shutil.disk_usage(settings.home).free // 4)
    )
    for batch in dict.fromkeys(sandbox.batch for sandbox in journal.state.live.values() if not sandbox.settled):
        scheduler.add(batch)
    tenancy.follow()
    bus.serve(subjects.held("lifecycle"), tenancy.held)
    bus.listen(subjects.heartbeat("*"), upkeep.hear)
    queries = Queries(journal, scheduler, admission, upkeep)
    bus.serve(subjects.lifecycle("*", "*"), queries.handle)
    bus.listen(subjects.cache_reads("*"), queries.overviews.hear_reads)
    bus.work(streams.REQUESTS, "dsec.>", "lifecycle", admission.admit)
    await bus.start()
    await bus.nats.publish(subjects.ROLL_CALL)
    service.background(scheduler.run(), vital=True)
    service.background(upkeep.run(), vital=True)
    service.background(note_waits(journal, scheduler), vital=True)
    service.background(queries.overviews.run())
    yield


service.run(serve, after=standby.await_turn)
