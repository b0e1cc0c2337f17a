"""The projects service."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from dsec_common import service
from dsec_common.settings import Settings


@asynccontextmanager
async def serve(settings: Settings) -> AsyncIterator[None]:
    yield


service.run(serve)
