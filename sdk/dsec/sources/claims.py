"""Taking turns with every other client of the project, so that an image or a layer is imported once."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from dsec.image_layers import Layers
from dsec_schemas import wire
from dsec_schemas.errors import Error
from dsec_schemas.fields import new_id
from dsec_schemas.images import CLAIM_SILENCE, Claim, Granted


@contextlib.asynccontextmanager
async def claimed(layers: Layers, name: str) -> AsyncIterator[None]:
    """Waits for whoever has `name`. If they die it is free within seconds; a lost claim only costs work done twice."""
    claim = wire.build(Claim, holder=new_id(), name=name)

    async def renew() -> None:
        while True:
            await asyncio.sleep(CLAIM_SILENCE / 3)
            with contextlib.suppress(Error):
                await layers.ask("claim", claim, Granted)

    pause = 0.02
    while not (await layers.ask("claim", claim, Granted)).granted:
        await asyncio.sleep(pause := min(pause * 1.5, 0.5))
    renewing = asyncio.create_task(renew())
    try:
        yield
    finally:
        renewing.cancel()
        with contextlib.suppress(Error, TimeoutError):
            async with asyncio.timeout(2):
                await layers.ask("claim", claim.model_copy(update={"release": True}), Granted)
