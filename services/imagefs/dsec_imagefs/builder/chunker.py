"""Laying files out in blocks, and cutting the blocks into chunks that follow the files.

A large file has chunks of its own, counted from its start, so it has the same chunks in any layer. Small
files share a chunk, which ends after a file chosen by its content: two layers that hold the same run of
small files soon cut it at the same places.
"""

import zlib
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures.thread import ThreadPoolExecutor

from dsec_imagefs import chunks
from dsec_imagefs.erofs import BLOCK, round_up

_SMALL = 32 * 1024
_BATCH = 16


def _pack_all(batch: list[bytes]) -> list[chunks.Chunk]:
    return [chunks.pack(data) for data in batch]


class Chunker:
    def __init__(self, emit: Callable[[chunks.Chunk], None], threads: int) -> None:
        self.next_block = 1
        self._emit = emit
        self._threads = threads
        self._pool = ThreadPoolExecutor(threads)
        self._group = bytearray()
        self._batch: list[bytes] = []
        self._packing: deque[Future[list[chunks.Chunk]]] = deque()

    def add(self, read: Callable[[int], bytes], size: int) -> int:
        """Take a file's content, and return its first block."""
        if not size:
            return 0
        address = self.next_block
        self.next_block += round_up(size) // BLOCK
        if size > _SMALL:
            self._end_group()
            for start in range(0, size, chunks.MAX_SIZE):
                length = min(chunks.MAX_SIZE, size - start)
                self._cut(read(length).ljust(round_up(length), b"\0"))
        else:
            data = read(size).ljust(round_up(size), b"\0")
            if len(self._group) + len(data) > chunks.MAX_SIZE:
                self._end_group()
            self._group += data
            if len(self._group) >= _SMALL and zlib.crc32(data[:256]) % 4 == 0:
                self._end_group()
        return address

    def finish(self) -> None:
        self._end_group()
        self._submit(backlog=0)

    def _end_group(self) -> None:
        if self._group:
            self._cut(bytes(self._group))
            self._group.clear()

    def _cut(self, data: bytes) -> None:
        self._batch.append(data)
        if len(self._batch) == _BATCH:
            self._submit(backlog=2 * self._threads)

    def _submit(self, backlog: int) -> None:
        self._packing.append(self._pool.submit(_pack_all, self._batch))
        self._batch = []
        while len(self._packing) > backlog:
            for chunk in self._packing.popleft().result():
                self._emit(chunk)
