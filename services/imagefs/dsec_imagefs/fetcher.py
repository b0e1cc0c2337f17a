"""Bringing indexes and chunks from the store into the cache.

Everyone who wants a chunk shares one fetch, whichever layer they want it for, and chunks that lie side by
side in a blob come in one read.
"""

import asyncio
import hashlib
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from dsec_common import metrics
from dsec_common.service import background
from dsec_imagefs import cache
from dsec_imagefs.events import Layer
from dsec_imagefs.index import Index, Location
from dsec_imagefs.log import Log
from dsec_imagefs.remote import Damage, Remote
from dsec_imagefs.stores import Span
from dsec_schemas.errors import Error, InfrastructureError, NotFound

FETCHED = metrics.Counter("store_read_bytes", "Bytes of chunks read from the layer store.")
_GAP = 32 * 1024
"""Reading this much that nobody wants is cheaper than a second request."""
_BATCH_BYTES, _BATCH_SPANS = 4 * 2**20, 16
_INDEX_MEMORY = 256 * 2**20
_PREFETCHES = 6

Frames = dict[bytes, bytes]
"""Compressed chunks, by id."""


@dataclass(slots=True)
class Batch:
    """One call to the store."""

    spans: list[Span] = field(default_factory=list)
    chunks: list[tuple[bytes, Location, int]] = field(default_factory=list)
    """Each chunk's id, its place, and the number of the span that holds it."""
    size: int = 0

    def split(self, pieces: list[bytes]) -> tuple[Frames, Damage | None]:
        frames, damage = {}, None
        for chunk_id, location, span in self.chunks:
            start = location.offset - self.spans[span].offset
            frame = pieces[span][start : start + location.length]
            if zlib.crc32(frame) == location.crc:
                frames[chunk_id] = frame
            else:
                damage = Damage(location.blob)
        return frames, damage


def plan(wanted: dict[bytes, Location]) -> Iterator[Batch]:
    batch = Batch()
    for chunk_id, location in sorted(wanted.items(), key=lambda item: item[1]):
        if batch.size >= _BATCH_BYTES or len(batch.spans) >= _BATCH_SPANS:
            yield batch
            batch = Batch()
        last = batch.spans[-1] if batch.spans else None
        if last and last.key == location.blob and location.offset <= last.offset + last.length + _GAP:
            batch.spans[-1] = last._replace(length=location.offset + location.length - last.offset)
            batch.size += batch.spans[-1].length - last.length
        else:
            batch.spans.append(Span(location.blob, location.offset, location.length))
            batch.size += location.length
        batch.chunks.append((chunk_id, location, len(batch.spans) - 1))
    if batch.chunks:
        yield batch


class Fetcher:
    def __init__(self, log: Log, remote: Remote, files: cache.Cache) -> None:
        self._log, self._remote, self.cache = log, remote, files
        self._indexes: OrderedDict[str, Index] = OrderedDict()
        self._index_bytes = 0
        self._loading: dict[str, asyncio.Task[Index]] = {}
        self._flights: dict[bytes, asyncio.Future[Frames | Error]] = {}
        self._prefetching = asyncio.Semaphore(_PREFETCHES)

    async def index(self, digest: str) -> Index:
        # A known layer is read even while the bus is down.
        layer = self._log.catalog.layers.get(digest) or (await self._log.current()).layers.get(digest)
        if layer is None:
            raise NotFound(f"no layer {digest}; gc has removed it")
        if index := self._indexes.get(layer.index):
            self._indexes.move_to_end(layer.index)
            return index
        if layer.index not in self._loading:
            self._loading[layer.index] = asyncio.create_task(self._load(layer))
        return await asyncio.shield(self._loading[layer.index])

    def remember(self, key: str, index: Index) -> None:
        self._indexes[key] = index
        self._index_bytes += len(index.data)
        while self._index_bytes > _INDEX_MEMORY and len(self._indexes) > 1:
            self._index_bytes -= len(self._indexes.popitem(last=False)[1].data)

    async def frame(self, index: Index, number: int, neighbours: Iterable[int] = ()) -> bytes:
        """One chunk, compressed. What is missing of its `neighbours` comes in the same read."""
        chunk_id = index.id(number)
        wanted = self._absent(index, neighbours)
        while True:
            joined = chunk_id in self._flights
            frame = None if joined else cache.read(self.cache.root, cache.chunk_name(chunk_id))
            if not (frame or joined):
                wanted[chunk_id] = index.location(number)
            for batch in plan(wanted):
                self._start(batch, chunk_id)
            if frame:
                return frame
            outcome = await asyncio.shield(self._flights[chunk_id])
            if not isinstance(outcome, Error) and chunk_id in outcome:
                return outcome[chunk_id]
            if isinstance(outcome, Error) and not joined:
                raise type(outcome)(*outcome.args)
            wanted = {}  # that fetch was for the sake of another chunk, which may be what failed it

    async def prefetch(
        self, index: Index, numbers: Iterable[int], fetched: Callable[[int], None] = lambda size: None
    ) -> None:
        """Fetch what the cache lacks of these chunks. A read that needs one of them meanwhile goes first."""

        async def fetch(planned: Batch) -> None:
            async with self._prefetching:
                wanted = {chunk: place for chunk, place, _ in planned.chunks if self._lacks(chunk)}
                for task in [self._start(batch, None) for batch in plan(wanted)]:
                    if error := await asyncio.shield(task):
                        raise error
            fetched(sum(place.length for _, place, _ in planned.chunks))

        wanted = await asyncio.to_thread(self._absent, index, numbers)
        tasks = [asyncio.create_task(fetch(batch)) for batch in plan(wanted)]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    def _lacks(self, chunk_id: bytes) -> bool:
        return chunk_id not in self._flights and not self.cache.has(cache.chunk_name(chunk_id))

    def _absent(self, index: Index, numbers: Iterable[int]) -> dict[bytes, Location]:
        ids = ((index.id(number), number) for number in numbers if not index.is_metadata(number))
        return {chunk_id: index.location(number) for chunk_id, number in ids if self._lacks(chunk_id)}

    def _start(self, batch: Batch, needed: bytes | None) -> asyncio.Task[Error | None]:
        flight = asyncio.get_running_loop().create_future()
        self._flights.update((chunk_id, flight) for chunk_id, _, _ in batch.chunks)
        return background(self._fly(batch, needed, flight))

    async def _fly(self, batch: Batch, needed: bytes | None, flight: asyncio.Future[Frames | Error]) -> Error | None:
        """A corrupt chunk fails the batch only if it is the `needed` one, or if all are needed."""
        ids = {chunk_id for chunk_id, _, _ in batch.chunks}

        def verify(pieces: list[bytes]) -> Frames:
            frames, damage = batch.split(pieces)
            if damage and (needed is None or (needed in ids and needed not in frames)):
                raise damage
            return frames

        def keep(frames: Frames) -> None:
            for chunk_id, frame in frames.items():
                self.cache.put(cache.chunk_name(chunk_id), frame)

        try:
            frames = await self._remote.read(batch.spans, verify)
        except Exception as error:
            failure = error if isinstance(error, Error) else InfrastructureError(f"a fetch failed: {error!r}")
            self._land(ids)
            flight.set_result(failure)
            return failure
        FETCHED.add(batch.size)
        self._land(ids - frames.keys())
        flight.set_result(frames)
        await asyncio.sleep(0)  # readers are answered before the cache is written
        try:
            await asyncio.to_thread(keep, frames)
        finally:
            self._land(frames)
        return None

    def _land(self, ids: Iterable[bytes]) -> None:
        for chunk_id in ids:
            del self._flights[chunk_id]

    async def _load(self, layer: Layer) -> Index:
        def verify(pieces: list[bytes]) -> bytes:
            if hashlib.sha256(pieces[0]).hexdigest() != layer.index_sha256:
                raise Damage(layer.index)
            return pieces[0]

        name = cache.index_name(layer.digest)
        try:
            try:
                data = verify([cache.read(self.cache.root, name) or b""])
                self.cache.touch(name)
            except Damage:
                data = await self._remote.read([Span(layer.index, 0, layer.index_size)], verify)
                background(asyncio.to_thread(self.cache.put, name, data))
        finally:
            del self._loading[layer.index]
        self.remember(layer.index, index := Index(data))
        return index
