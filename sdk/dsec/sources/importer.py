"""From a source to a tagged image. Layers that the project has are skipped, so a second try resumes the first."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable
from typing import Any, TypeVar

from dsec.image_layers import Layers, check_name
from dsec.sources import Blob, OnProgress, Source, local_errors, oci, prefixed
from dsec.sources.archives import open_archive, open_layout
from dsec.sources.claims import claimed
from dsec.sources.daemon import open_daemon
from dsec.sources.registry import open_registry
from dsec_schemas import wire
from dsec_schemas.errors import Error
from dsec_schemas.fields import new_id
from dsec_schemas.images import SOURCES, Conversion, ImageInfo, Worker

T = TypeVar("T")

_LAYERS_AT_ONCE = 4
_OPENERS = dict(zip(SOURCES, (open_registry, open_daemon, open_archive, open_layout), strict=True))


async def node_platform(layers: Layers) -> oci.Platform:
    """Images are for the cluster's processors, whatever the caller's is."""
    return oci.Platform.parse((await layers.ask("worker", wire.Empty(), Worker)).machine)


async def in_parallel(jobs: Iterable[Callable[[], Coroutine[Any, Any, T]]], at_once: int) -> list[T]:
    """Results in order. The first failure cancels the rest, and is raised once they have cleaned up."""
    room = asyncio.Semaphore(at_once)

    async def run(job: Callable[[], Coroutine[Any, Any, T]]) -> T:
        async with room:
            return await job()

    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(run(job)) for job in jobs]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]


async def import_image(
    layers: Layers, source: str, name: str, platform: str | None, progress: OnProgress | None
) -> ImageInfo:
    check_name(name)
    prefix, holder = next(prefix for prefix in SOURCES if source.startswith(prefix)), new_id()
    wanted = oci.Platform.parse(platform) if platform else await node_platform(layers)
    try:
        with local_errors():
            async with _OPENERS[prefix](source.removeprefix(prefix), wanted) as image:
                digests = await _convert(layers, holder, image, progress)
    except Error as error:
        raise prefixed(f"cannot import {source}", error) from None
    return await layers.put(holder, name, digests or [await layers.empty(holder)], image.config)


async def _convert(layers: Layers, holder: str, image: Source, progress: OnProgress | None) -> list[str]:
    blobs = {blob.diff_id: blob for blob in image.blobs}
    total = sum(blob.size for blob in blobs.values())
    done: dict[str, int] = {}
    digests: dict[str, str] = {}

    def advance(blob: Blob, count: int) -> None:
        done[blob.diff_id] = max(done.get(blob.diff_id, 0), min(count, blob.size))
        if progress:
            progress(sum(done.values()), total)

    async def pieces(blob: Blob) -> AsyncGenerator[bytes, None]:
        count = 0
        async with contextlib.aclosing(blob.read()) as source:
            async for piece in source:
                yield piece
                advance(blob, count := count + len(piece))

    async def convert(blob: Blob) -> None:
        if not (layer := await layers.find(holder, blob.diff_id)):
            async with claimed(layers, f"layer {blob.diff_id}"):
                layer = await layers.find(holder, blob.diff_id) or await layers.convert(
                    holder, lambda: pieces(blob), Conversion(source=blob.diff_id)
                )
        digests[blob.diff_id] = layer.digest
        advance(blob, blob.size)

    largest_first = sorted(blobs.values(), key=lambda blob: -blob.size)
    await in_parallel([functools.partial(convert, blob) for blob in largest_first], _LAYERS_AT_ONCE)
    return [digests[blob.diff_id] for blob in image.blobs]
