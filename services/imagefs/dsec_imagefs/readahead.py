"""Guessing which chunks are read next: from the reads just before, and from a layer's first runs."""

import asyncio
import base64
import contextlib
import time
import zlib
from dataclasses import dataclass, field

from dsec_common.service import background
from dsec_imagefs import cache, events
from dsec_imagefs.catalog import PROFILED_RUNS
from dsec_imagefs.fetcher import Fetcher
from dsec_imagefs.index import Index
from dsec_imagefs.log import Log
from dsec_imagefs.reads import READS, WAITED
from dsec_schemas.errors import Error
from dsec_schemas.fields import KIB, MIB, new_id
from dsec_schemas.subjects import SYSTEM

_FIRST_WINDOW, _PIPELINED_WINDOW, _LAST_WINDOW = 256 * KIB, 2 * MIB, 16 * MIB
_MARKS = 256
_RUN_SECONDS = 300
_FEW_CHUNKS, _MANY_CHUNKS = 128, 2048
"""A run notes a third of a layer, within these bounds: one that reads all must not make every node fetch all."""


class Streams:
    """Windows that double while a reader moves forward. A wide one is fetched before the reader needs it."""

    def __init__(self, cache_size: int) -> None:
        self._widest = max(_FIRST_WINDOW, min(_LAST_WINDOW, cache_size // 8))  # or it is evicted before it is read
        self._marks: dict[int, tuple[int, int]] = {}
        """On reaching this chunk, fetch from that chunk on, this many bytes."""

    def advance(self, index: Index, number: int, missed: bool) -> range:
        if not missed and number not in self._marks:
            return range(0)
        first, window = self._marks.pop(number, (number, _FIRST_WINDOW))
        chunks = index.covering(index.start(first), window)
        if chunks.stop < index.count:
            mark = chunks[len(chunks) // 4] if window >= _PIPELINED_WINDOW else chunks.stop
            self._marks[mark] = chunks.stop, min(2 * window, self._widest)
            if len(self._marks) > _MARKS:
                del self._marks[next(iter(self._marks))]
        return chunks


@dataclass(slots=True)
class _Run:
    """The chunks of a layer that this node has read since it mounted the layer."""

    id: str = field(default_factory=new_id)
    ends: float = field(default_factory=lambda: time.monotonic() + _RUN_SECONDS)
    chunks: set[int] = field(default_factory=set)
    reporting: bool = False


class ReadAhead:
    def __init__(self, log: Log, fetcher: Fetcher) -> None:
        self._log, self._fetcher = log, fetcher
        self._streams: dict[str, Streams] = {}
        self._runs: dict[str, _Run] = {}

    def mounted(self, digest: str, index: Index) -> None:
        profile = self._log.catalog.profiles.get(digest)
        if not profile or len(profile.runs) < PROFILED_RUNS:
            self._runs[digest] = _Run()
        if profile:
            bits = reversed(f"{profile.chunks:b}")
            background(self._quietly(index, [number for number, bit in enumerate(bits) if bit == "1"]))

    def unmounted(self, digest: str) -> None:
        self._streams.pop(digest, None)
        self._runs.pop(digest, None)

    async def missed(self, digest: str, number: int) -> bytes:
        index = await self._fetcher.index(digest)
        ahead = self._note(digest, index, number, missed=True)
        READS.add(1, "miss")
        began = time.monotonic()
        try:
            return await self._fetcher.frame(index, number, ahead)
        finally:
            WAITED.add(time.monotonic() - began)

    async def hit(self, digest: str, number: int) -> None:
        READS.add(1, "hit")
        index = await self._fetcher.index(digest)
        self._fetcher.cache.touch(cache.chunk_name(index.id(number)))
        if ahead := self._note(digest, index, number, missed=False):
            background(self._quietly(index, ahead))

    def _note(self, digest: str, index: Index, number: int, missed: bool) -> range:
        if (run := self._runs.get(digest)) and number not in run.chunks:
            if time.monotonic() > run.ends or len(run.chunks) >= min(max(_FEW_CHUNKS, index.count // 3), _MANY_CHUNKS):
                del self._runs[digest]
            else:
                run.chunks.add(number)
                if not run.reporting:
                    run.reporting = True
                    background(self._report(digest, run))
        return self._streams.setdefault(digest, Streams(self._fetcher.cache.limit)).advance(index, number, missed)

    async def _report(self, digest: str, run: _Run) -> None:
        """Soon at first, and then ever more rarely."""
        await asyncio.sleep(max(1, (time.monotonic() - run.ends + _RUN_SECONDS) / 2))
        run.reporting = False
        bits = sum(1 << number for number in run.chunks)
        bitmap = base64.b64encode(zlib.compress(bits.to_bytes(bits.bit_length() // 8 + 1, "little")))
        await self._log.append(SYSTEM, events.Touched(layer=digest, run=run.id, bitmap=bitmap.decode()))

    async def _quietly(self, index: Index, numbers: range | list[int]) -> None:
        with contextlib.suppress(Error):  # a read that needs the chunk will try again, and report
            await self._fetcher.prefetch(index, numbers)
