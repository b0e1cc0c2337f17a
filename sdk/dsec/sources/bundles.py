"""The named files of an image on the caller's disk: a directory, or an untrusted tar that is never unpacked."""

import bz2
import contextlib
import errno
import gzip
import lzma
import os
import posixpath
import stat
import tarfile
import tempfile
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import IO, Any, Protocol

from dsec.image_layers import read_ahead
from dsec_schemas import tars
from dsec_schemas.errors import InvalidRequest
from dsec_schemas.fields import GIB
from dsec_schemas.wire import CHUNK

_MAX_ENTRIES, _MAX_LINKS = 100_000, 8
_MAX_RATIO = 100
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {b"\x1f\x8b": gzip.open, b"\xfd7zXZ": lzma.open, b"BZh": bz2.open}


class Bundle(Protocol):
    def size(self, name: str) -> int: ...

    def pieces(self, name: str) -> Generator[bytes, None, None]: ...


def section(fd: int, offset: int, size: int) -> Generator[bytes, None, None]:
    """A part of a file, which others may be reading too."""
    end = offset + size
    while offset < end:
        if not (piece := os.pread(fd, min(CHUNK, end - offset), offset)):
            raise InvalidRequest("the archive is cut short")
        offset += len(piece)
        yield piece


def scratch_file() -> IO[bytes]:
    """It has no name, so nothing stays behind. /tmp is often RAM, so it is only the last choice."""
    usual = "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK)
    return tempfile.TemporaryFile(dir="/var/tmp" if usual else None)


async def spool(pieces: Generator[bytes, None, None], file: IO[bytes], limit: int | None = None) -> None:
    """Copy to a scratch file, which never takes more than half of the free space."""

    def write() -> Generator[bytes, None, None]:
        with contextlib.closing(pieces):
            for piece in pieces:
                if file.tell() + len(piece) > room:
                    raise InvalidRequest(
                        f"it needs more than {room:,} bytes of scratch space; save it as a plain tar file, "
                        "or point TMPDIR at a larger disk"
                    )
                file.write(piece)
                yield b""
        file.flush()

    space = os.fstatvfs(file.fileno())
    room = min(filter(None, [limit, space.f_bavail * space.f_frsize // 2 + 1]))
    async with contextlib.aclosing(read_ahead(write())) as steps:
        async for _ in steps:
            pass


class Directory:
    def __init__(self, root: Path) -> None:
        self._root = root.resolve()

    def size(self, name: str) -> int:
        status = (self._root / name).stat()
        if not stat.S_ISREG(status.st_mode):
            raise InvalidRequest(f"{self._root / name} is not a regular file")
        return status.st_size

    def pieces(self, name: str) -> Generator[bytes, None, None]:
        size = self.size(name)
        with open(self._root / name, "rb", buffering=0) as file:
            yield from section(file.fileno(), 0, size)


class Tar:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._members: dict[str, tarfile.TarInfo] = {}
        file.seek(0)
        with readable(), tarfile.TarFile(fileobj=file, tarinfo=tars.Member) as archive:
            for count, member in enumerate(archive):
                if count == _MAX_ENTRIES:
                    raise InvalidRequest(f"the archive has more than {_MAX_ENTRIES:,} entries, so it is no saved image")
                self._members[posixpath.normpath(f"/{member.name}".replace("//", "/"))] = member

    def size(self, name: str) -> int:
        return self._find(name).size

    def pieces(self, name: str) -> Generator[bytes, None, None]:
        member = self._find(name)
        yield from section(self._file.fileno(), member.offset_data, member.size)

    def _find(self, name: str) -> tarfile.TarInfo:
        """Docker saves a repeated layer as a link. Links lead only to other entries."""
        path = posixpath.join("/", name)
        for _ in range(_MAX_LINKS):
            if not (member := self._members.get(posixpath.normpath(path))):
                break
            if member.isreg() and not member.issparse():
                return member
            path = posixpath.join(posixpath.dirname(path) if member.issym() else "/", member.linkname)
        raise InvalidRequest(f"the archive has no file {name[:200]!r}")


@contextlib.contextmanager
def readable() -> Iterator[None]:
    try:
        yield
    except (*tars.UNREADABLE, MemoryError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # EINVAL: a seek to nowhere
            raise
        raise InvalidRequest(f"it is damaged, or not a tar file that is plain, gzip, xz or bzip2 ({error})") from None


def _unpacked(file: IO[bytes]) -> Generator[bytes, None, None]:
    with readable():
        yield from iter(lambda: file.read(CHUNK), b"")


async def seekable(path: Path, stack: contextlib.ExitStack) -> IO[bytes]:
    """The plain tar at `path`. One that is compressed, or comes through a pipe, goes to a scratch file."""
    file = stack.enter_context(open(path, "rb"))  # noqa: SIM115
    head = file.peek(8)
    decompress = next((opener for magic, opener in _DECOMPRESSORS.items() if head.startswith(magic)), None)
    if file.seekable() and not decompress:
        return file
    limit = GIB + _MAX_RATIO * path.stat().st_size if file.seekable() else None
    await spool(_unpacked(decompress(file) if decompress else file), copy := stack.enter_context(scratch_file()), limit)
    return copy
