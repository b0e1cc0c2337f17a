"""The rollouts service on the bus."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from dsec_common import bus, service, standby
from dsec_common.settings import Settings
from dsec_rollouts.api import Api
from dsec_rollouts.records import Records
from dsec_schemas import subjects


@asynccontextmanager
async def serve(settings: Settings) -> AsyncIterator[None]:
    nats = await bus.connect(settings)
    records = Records(nats)
    await records.declare(settings)
    api = Api(settings, records)
    await api.recover()
    await bus.serve(nats, subjects.rollouts("*", "*"), api.handle)
    await nats.flush()
    yield


service.run(serve, after=standby.await_turn)
