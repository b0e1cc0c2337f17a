"""How far a template build has come. The cluster holds it, so that any gateway can answer for any build.

A token can store nothing in the cluster but images, so a record is a variable of an image that has no files.
"""

import contextlib
import time
from typing import Literal

from dsec import AsyncClient, InvalidRequest, NotFound
from dsec_gateway.e2b.startup import Size
from dsec_schemas import wire
from dsec_schemas.fields import new_id
from dsec_schemas.images import ImageConfig, ImageInfo

RECORDS, _VARIABLE = "e2b-builds", "DSEC_BUILD"
BEAT = 15.0
"""Seconds between the saves of a build that runs."""
_LASTS = {"waiting": 3600.0, "building": 8 * BEAT}
KEPT = 120.0
"""Seconds for which an ended build can be asked about."""


class Record(wire.Model):
    format: Literal[1] = 1
    names: list[str]
    size: Size
    status: Literal["waiting", "building", "ready", "error"] = "waiting"
    failure: str | None = None
    saved: float = 0

    @property
    def over(self) -> bool:
        return self.status not in _LASTS


def _record(image: ImageInfo) -> Record:
    """One that was not saved in time has failed."""
    record = wire.decode(Record, image.config.env.get(_VARIABLE, "").encode())
    if not record.over and time.time() > (end := record.saved + _LASTS[record.status]):
        cause = "the build was never started" if record.status == "waiting" else "the build's gateway has stopped"
        record.status, record.saved = "error", end
        record.failure = f"{cause}; build again, and finished steps come from the cache"
    return record


async def save(client: AsyncClient, build_id: str, record: Record) -> None:
    layers, holder = client.images.layers, new_id()
    config = ImageConfig(env={_VARIABLE: record.model_copy(update={"saved": time.time()}).model_dump_json()})
    await layers.put(holder, f"{RECORDS}:{build_id}", [await layers.empty(holder)], config)


async def load(client: AsyncClient, build_id: str) -> Record:
    with contextlib.suppress(NotFound, InvalidRequest):
        return _record(await client.images.get(f"{RECORDS}:{build_id}"))
    raise NotFound(f"the project has no such build; one that has ended is forgotten after {KEPT:g} s")


async def remove(client: AsyncClient, build_id: str) -> None:
    with contextlib.suppress(NotFound):
        await client.images.remove(f"{RECORDS}:{build_id}")


async def sweep(client: AsyncClient) -> int:
    """Remove the records that a stopped gateway or a caller has left, and count the builds under way."""
    under_way = 0
    for image in await client.images.list():
        repository, _, build_id = image.name.partition(":")
        if repository == RECORDS:
            with contextlib.suppress(InvalidRequest):  # an image that someone else has given this name
                under_way += not (record := _record(image)).over
                if record.over and time.time() > record.saved + KEPT:
                    await remove(client, build_id)
    return under_way
