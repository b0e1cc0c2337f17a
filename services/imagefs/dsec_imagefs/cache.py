"""What a node has fetched: one file for each chunk, still compressed, and one for each index.

Readers verify every file, so nothing is synced and a crash costs at most a second fetch. Past the size limit
the files used longest ago go. Safe from any thread.
"""

import contextlib
import logging
import os
import threading
from collections import OrderedDict
from pathlib import Path

from dsec_common import metrics
from dsec_imagefs.erofs import round_up

log = logging.getLogger(__name__)


def chunk_name(chunk_id: bytes) -> str:
    text = chunk_id.hex()
    return f"{text[:1]}/{text}"


def index_name(digest: str) -> str:
    return f"index/{digest}"


def read(root: Path, name: str) -> bytes | None:
    try:
        with open(f"{root}/{name}", "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return None


def remove(root: Path, name: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(f"{root}/{name}")


class Cache:
    def __init__(self, root: Path, limit: int) -> None:
        self.root, self.limit = root, limit
        self._sizes: OrderedDict[str, int] = OrderedDict()
        self._used = 0
        self._lock = threading.Lock()
        metrics.gauge("layer_cache_bytes", "The size of the layer cache.", lambda: self._used)
        root.mkdir(0o700, parents=True, exist_ok=True)

    def scan(self) -> None:
        """Take in what an earlier process left, as older than anything since."""
        found = []
        for path in self.root.glob("*/*"):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                found.append((max(status.st_atime, status.st_mtime), path, round_up(status.st_size)))
        for _, path, size in sorted(found, reverse=True):
            name = f"{path.parent.name}/{path.name}"
            with self._lock:
                if name not in self._sizes:
                    self._sizes[name] = size
                    self._sizes.move_to_end(name, last=False)
                    self._used += size
        self._evict()

    def has(self, name: str) -> bool:
        return os.access(f"{self.root}/{name}", os.F_OK)

    def touch(self, name: str) -> None:
        with self._lock:
            if name in self._sizes:
                self._sizes.move_to_end(name)

    def put(self, name: str, data: bytes) -> None:
        """A full disk is no reason to fail a read, so this never raises."""
        draft = f"{name}.{threading.get_native_id()}"
        try:
            try:
                fd = os.open(f"{self.root}/{draft}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
            except FileNotFoundError:
                (self.root / name).parent.mkdir(0o700, parents=True, exist_ok=True)
                fd = os.open(f"{self.root}/{draft}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
            try:
                os.write(fd, data)
            finally:
                os.close(fd)
            os.rename(f"{self.root}/{draft}", f"{self.root}/{name}")
        except OSError as error:
            log.warning("cannot cache %s: %s", name, error)
            remove(self.root, draft)
            return
        with self._lock:
            self._used += round_up(len(data)) - self._sizes.pop(name, 0)
            self._sizes[name] = round_up(len(data))
        self._evict()

    def _evict(self) -> None:
        while self._used > self.limit:
            with self._lock:
                if not self._sizes:
                    return
                name, size = self._sizes.popitem(last=False)
                self._used -= size
            remove(self.root, name)
