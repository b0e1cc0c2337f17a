"""A store in a directory, local or shared."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from dsec_imagefs.stores import Span

_RESERVE = 256 * 2**20
"""An import stops short of filling the disk."""


class DirectoryStore:
    def __init__(self, root: Path) -> None:
        self.root = root
        root.mkdir(parents=True, exist_ok=True)

    def prepare(self, folder: str) -> None:
        (self.root / folder).mkdir(mode=0o700, exist_ok=True)

    def put(self, key: str, data: bytes) -> None:
        with self._mounted(key):
            self._write(self.root / key, data)

    @contextlib.contextmanager
    def _mounted(self, key: str) -> Iterator[None]:
        """Tells an absent store from an absent object."""
        try:
            yield
        except FileNotFoundError:
            if (folder := (self.root / key).parent).is_dir():
                raise
            raise OSError(f"its folder {folder} is missing; is it mounted?") from None

    def _write(self, path: Path, data: bytes) -> None:
        if shutil.disk_usage(path.parent).free < len(data) + _RESERVE:
            raise OSError(errno.ENOSPC, f"under {_RESERVE >> 20} MiB are free; try `dsec image gc`")
        # Nobody learns the key before this returns, so there is no rename, which 3FS makes a transaction of.
        with open(path, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

    def read(self, spans: Sequence[Span]) -> list[bytes]:
        with contextlib.ExitStack() as stack:
            fds = {key: self._open(key, stack) for key in {span.key for span in spans}}
            return self._read(fds, spans)

    def sizes(self, folder: str) -> dict[str, int]:
        found = {}
        for path in (self.root / folder).glob("*"):
            with contextlib.suppress(FileNotFoundError):
                found[f"{folder}/{path.name}"] = path.stat().st_size
        return found

    def delete(self, key: str) -> None:
        (self.root / key).unlink(missing_ok=True)

    def _open(self, key: str, stack: contextlib.ExitStack) -> int:
        with self._mounted(key):
            fd = os.open(f"{self.root}/{key}", os.O_RDONLY)
        stack.callback(os.close, fd)
        return fd

    def _read(self, fds: dict[str, int], spans: Sequence[Span]) -> list[bytes]:
        found = []
        for key, offset, length in spans:
            data = b""
            while len(data) < length and (more := os.pread(fds[key], length - len(data), offset + len(data))):
                data += more
            found.append(data)
        return found
