"""Packing a new layer's chunks into large blobs, leaving out those that the store has.

No table of all chunks exists. Each layer publishes a few of its chunks as hooks, and a writer that meets a
hook reads that layer's index and reuses whatever the two share. Chunks wait a blob's length before they are
written, so a hook also saves the chunks before it.
"""

import asyncio
import contextlib
import zlib

from dsec_imagefs.catalog import Catalog
from dsec_imagefs.chunks import Chunk
from dsec_imagefs.fetcher import Fetcher
from dsec_imagefs.index import Location, Row
from dsec_imagefs.remote import Remote
from dsec_schemas.errors import Error

BLOB_SIZE = 32 * 2**20
_HOOK_SPACING, _MIN_HOOKS = 2 * 2**20, 8
_MAX_HOOKS = 20_000
_MAX_RELATIVES = 64


def _hook(chunk_id: bytes) -> int:
    return int.from_bytes(chunk_id[:6])


class BlobWriter:
    def __init__(self, writer: str, catalog: Catalog, remote: Remote, fetcher: Fetcher) -> None:
        self._writer, self._catalog, self._remote, self._fetcher = writer, catalog, remote, fetcher
        self._order: list[tuple[bytes, int]] = []
        self._known: dict[bytes, Location] = {}
        self._relatives: set[str] = set()
        self._waiting: dict[bytes, bytes] = {}
        self._waiting_size = 0
        self._putting: asyncio.Task[None] | None = None
        self.keys: list[str] = []
        self.hooks: list[int] = []

    async def add(self, chunk: Chunk) -> None:
        self._order.append((chunk.id, chunk.size))
        if relative := self._catalog.hooks.get(_hook(chunk.id)):
            await self._learn(relative)
        if chunk.id not in self._known and chunk.id not in self._waiting:
            self._waiting[chunk.id] = chunk.frame
            self._waiting_size += len(chunk.frame)
            if self._waiting_size >= BLOB_SIZE:
                await self._flush()

    async def finish(self) -> list[Row]:
        await self._flush()
        await self.settle()
        if not self.hooks:  # so that its chunks can still be found when the layers that stored them are gone
            self.hooks = sorted({_hook(chunk_id) for chunk_id, _ in self._order})[:_MIN_HOOKS]
        return [Row(chunk_id, size, self._known[chunk_id]) for chunk_id, size in self._order]

    async def settle(self) -> None:
        putting, self._putting = self._putting, None
        if putting:
            await putting

    async def _learn(self, digest: str) -> None:
        if digest in self._relatives or len(self._relatives) >= _MAX_RELATIVES:
            return
        self._relatives.add(digest)
        if not self._catalog.sound(digest):
            return
        with contextlib.suppress(Error):  # then its chunks are stored again
            index = await self._fetcher.index(digest)
            for number in range(index.count):
                if not index.is_metadata(number):
                    self._known.setdefault(index.id(number), index.location(number))

    async def _flush(self) -> None:
        new = {chunk_id: frame for chunk_id, frame in self._waiting.items() if chunk_id not in self._known}
        self._waiting, self._waiting_size = {}, 0
        if not new:
            return
        key, offset = f"{self._writer}.{len(self.keys)}", 0
        for chunk_id, frame in new.items():
            self._known[chunk_id] = Location(key, offset, len(frame), zlib.crc32(frame))
            offset += len(frame)
        self.keys.append(key)
        if len(self.hooks) < _MAX_HOOKS:
            self.hooks += sorted(map(_hook, new))[: max(_MIN_HOOKS, offset // _HOOK_SPACING)]
        await self.settle()
        self._putting = asyncio.create_task(self._remote.put(key, b"".join(new.values())))
