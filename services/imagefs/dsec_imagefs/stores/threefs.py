"""A store on a 3FS mount. Writes are POSIX. Reads go through USRBIO where its binding is installed."""

import contextlib
import importlib
import os
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path
from typing import Any

from dsec_imagefs.stores import Span
from dsec_imagefs.stores.directory import DirectoryStore
from dsec_schemas.errors import InvalidRequest

_RINGS, _ENTRIES = 8, 32
_BUFFER = 8 * 2**20
_PIECE = 2**20
"""A long span is read as pieces, which 3FS serves from several storage targets at once."""


def open_3fs(root: Path) -> DirectoryStore:
    if not root.parent.is_dir():
        raise InvalidRequest(f"{root.parent} does not exist; is 3FS mounted?")
    try:
        usrbio = importlib.import_module("hf3fs_fuse.io")
    except ImportError:
        return DirectoryStore(root)
    mount_point = usrbio.extract_mount_point(str(root.resolve()))
    if not mount_point:
        raise InvalidRequest(f"{root} is not on a 3FS mount")
    return UsrbioStore(root, usrbio, mount_point)


class _Ring:
    """A queue and the memory that it reads into. Only the thread that made it may use it."""

    def __init__(self, usrbio: Any, mount_point: str) -> None:
        self._memory = SharedMemory(create=True, size=_BUFFER)
        try:
            self._vector = usrbio.make_iovec(self._memory, mount_point)
        finally:
            self._memory.unlink()  # 3FS has mapped it by now
        self._queue = usrbio.make_ioring(mount_point, _ENTRIES, for_read=True, io_depth=0)

    def read(self, fds: dict[str, int], spans: Sequence[Span]) -> list[bytes]:
        pieces: list[dict[int, bytes]] = [{} for _ in spans]
        pending = deque(
            (number, start, min(_PIECE, offset + length - start))
            for number, (_, offset, length) in enumerate(spans)
            for start in range(offset, offset + length, _PIECE)
        )
        while pending:
            used = count = 0
            while pending and count < _ENTRIES and used + pending[0][2] <= _BUFFER:
                number, start, length = pending.popleft()
                fd, note = fds[spans[number].key], (number, start, length, used)
                self._queue.prepare(self._vector[used : used + length], True, fd, start, userdata=note)
                used, count = used + length, count + 1
            results = list(self._queue.submit().wait(min_results=count))
            while len(results) < count:
                results += self._queue.wait(min_results=count - len(results))
            for done in results:  # in any order
                number, start, length, place = done.userdata
                if done.result < 0:
                    raise OSError(-done.result, os.strerror(-done.result), spans[number].key)
                assert self._memory.buf is not None
                pieces[number][start] = bytes(self._memory.buf[place : place + done.result])
                if 0 < done.result < length:
                    pending.append((number, start + done.result, length - done.result))
        return [b"".join(data for _, data in sorted(found.items())) for found in pieces]


class UsrbioStore(DirectoryStore):
    def __init__(self, root: Path, usrbio: Any, mount_point: str) -> None:
        super().__init__(root)
        self._usrbio, self._mount_point = usrbio, mount_point
        self._threads = ThreadPoolExecutor(_RINGS, "usrbio")
        self._own = threading.local()

    def _open(self, key: str, stack: contextlib.ExitStack) -> int:
        fd = super()._open(key, stack)
        self._usrbio.register_fd(fd)
        stack.callback(self._usrbio.deregister_fd, fd)  # before it is closed
        return fd

    def _read(self, fds: dict[str, int], spans: Sequence[Span]) -> list[bytes]:
        def read() -> list[bytes]:
            ring: _Ring = vars(self._own).pop("ring", None) or _Ring(self._usrbio, self._mount_point)
            found = ring.read(fds, spans)
            self._own.ring = ring  # not after a failure, which may have left reads in its queue
            return found

        return self._threads.submit(read).result()
