"""The projects service."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import tenacity

from dsec_common import bus, projects, service
from dsec_common.authority import Authority
from dsec_common.settings import Settings
from dsec_projects.api import Api
from dsec_projects.gate import Gate
from dsec_schemas import subjects
from dsec_schemas.errors import InfrastructureError


@asynccontextmanager
async def serve(settings: Settings) -> AsyncIterator[None]:
    authority = Authority(settings.home)
    nats = await bus.connect(settings)
    system = await bus.connect(settings.model_copy(update={"service_password": authority.system_user()}))
    followed = await projects.follow(nats, settings)
    gate = Gate(system, authority, followed, settings.stream_replicas)
    patiently = tenacity.retry(
        retry=tenacity.retry_if_exception_type(InfrastructureError), wait=tenacity.wait_fixed(0.2)
    )
    await patiently(gate.settle)()
    service.background(gate.keep(), vital=True)
    await bus.serve(nats, subjects.projects("*", "*", "*"), Api(nats, followed, authority, gate).handle, "projects")
    await nats.flush()
    yield


service.run(serve)
