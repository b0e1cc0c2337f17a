"""A flat, read-only file system in which the file named by a layer's digest is its EROFS image."""

import asyncio
import errno
import logging
import re
import stat
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path

import pyfuse3
from pyfuse3 import EntryAttributes, FileHandleT, FileNameT, FlagT, InodeT, ModeT, RequestContext

from dsec_common import layer_health
from dsec_imagefs import cache, chunks
from dsec_imagefs.fuse import INDEX
from dsec_imagefs.fuse.link import Link
from dsec_imagefs.index import Index

log = logging.getLogger(__name__)
_FOR_EVER = 10**9
_RECENT = 96
"""Chunks kept decompressed: the kernel's reads do not end where chunks do."""


@dataclass(slots=True)
class _File:
    layer: bytes
    size: int
    index: Index | None
    """Held in memory while the file is open, so that metadata needs neither the store nor the fetcher."""
    opened: int = 0


class LayerFiles(pyfuse3.Operations):
    def __init__(self, link: Link, node_dir: Path, cache_dir: Path) -> None:
        super().__init__()
        self._link, self._node_dir, self._cache_dir = link, node_dir, cache_dir
        self._inodes: dict[bytes, InodeT] = {}
        self._files: dict[int, _File] = {}
        self._recent: OrderedDict[bytes, bytes] = OrderedDict()

    async def lookup(self, parent_inode: InodeT, name: FileNameT, ctx: RequestContext) -> EntryAttributes:
        if not re.fullmatch(rb"[0-9a-f]{64}", name):
            raise pyfuse3.FUSEError(errno.ENOENT)
        if name not in self._inodes:
            layer = bytes.fromhex(name.decode())
            index = await self._index(layer)
            inode = self._inodes.setdefault(name, InodeT(len(self._inodes) + 2))
            self._files.setdefault(inode, _File(layer, index.size, index))
        return await self.getattr(self._inodes[name], ctx)

    async def getattr(self, inode: InodeT, ctx: RequestContext) -> EntryAttributes:
        attributes = EntryAttributes()
        attributes.st_ino = inode
        attributes.entry_timeout = attributes.attr_timeout = _FOR_EVER
        if file := self._files.get(inode):
            attributes.st_mode, attributes.st_size = ModeT(stat.S_IFREG | 0o444), file.size
        else:
            attributes.st_mode = ModeT(stat.S_IFDIR | 0o511)
        return attributes

    async def open(self, inode: InodeT, flags: FlagT, ctx: RequestContext) -> pyfuse3.FileInfo:
        file = self._files[inode]
        file.index = file.index or await self._index(file.layer)
        file.opened += 1
        return pyfuse3.FileInfo(fh=FileHandleT(inode), keep_cache=True)

    async def release(self, fh: FileHandleT) -> None:
        file = self._files[fh]
        file.opened -= 1
        if not file.opened:
            file.index = None

    async def read(self, fh: FileHandleT, off: int, size: int) -> bytes:
        file = self._files[fh]
        try:
            index = file.index or await self._index(file.layer)
            size = max(0, min(size, file.size - off))
            numbers = index.covering(off, size)
            parts = {number: self._local(file.layer, index, number) for number in numbers}
            if missing := [number for number, part in parts.items() if not part]:
                fetches = [self._fetched(file.layer, index, number) for number in missing]
                parts.update(zip(missing, await asyncio.gather(*fetches), strict=True))
            return index.cut(list(parts.values()), off, size)
        except Exception as error:  # anything but a FUSEError would end the process
            log.error("reading layer %s: %r", file.layer.hex(), error)
            # If this fails too the process ends, and a lost sandbox is better than a wrong exit code.
            layer_health.mark_failed(self._node_dir, file.layer.hex(), str(error))
            raise pyfuse3.FUSEError(errno.EIO) from None

    async def _index(self, layer: bytes) -> Index:
        try:
            return Index(await self._link.want(layer, INDEX))
        except Exception as error:
            log.error("opening layer %s: %r", layer.hex(), error)
            raise pyfuse3.FUSEError(errno.EIO) from None

    def _local(self, layer: bytes, index: Index, number: int) -> bytes:
        """The chunk, or nothing if it must be fetched."""
        chunk_id = index.id(number)
        if data := self._recent.get(chunk_id):
            self._recent.move_to_end(chunk_id)
            return data
        if index.is_metadata(number):
            return self._keep(chunk_id, index.metadata_chunk(number))
        name = cache.chunk_name(chunk_id)
        if (frame := cache.read(self._cache_dir, name)) is None:
            return b""
        try:
            data = chunks.unpack(chunk_id, frame)
        except chunks.Corrupt:
            cache.remove(self._cache_dir, name)
            return b""
        self._link.used(layer, number)
        return self._keep(chunk_id, data)

    async def _fetched(self, layer: bytes, index: Index, number: int) -> bytes:
        chunk_id = index.id(number)
        frame = await self._link.want(layer, number)
        return self._recent.get(chunk_id) or self._keep(chunk_id, chunks.unpack(chunk_id, frame))

    def _keep(self, chunk_id: bytes, data: bytes) -> bytes:
        self._recent[chunk_id] = data
        if len(self._recent) > _RECENT:
            self._recent.popitem(last=False)
        return data
