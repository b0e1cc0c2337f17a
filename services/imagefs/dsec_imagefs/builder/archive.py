"""Reading a tar, compressed or not, once from start to end."""

import bz2
import hashlib
import io
import lzma
import tarfile
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, cast

import zstandard
from isal import igzip, isal_zlib

from dsec_imagefs.builder import Job, Refused
from dsec_schemas import tars

UNREADABLE = (*tars.UNREADABLE, OSError, zstandard.ZstdError, cast(type[Exception], isal_zlib.error))

_BUFFER = 2**18
_ZSTD = (b"\x28\xb5\x2f\xfd", *(bytes([first]) + b"\x2a\x4d\x18" for first in range(0x50, 0x60)))
"""A frame, or one to skip, with which pzstd begins."""
_DECOMPRESSORS: dict[bytes | tuple[bytes, ...], Callable[[Any], Any]] = {
    b"\x1f\x8b\x08": lambda file: igzip.IGzipFile(fileobj=file, mode="rb"),  # type: ignore[no-untyped-call]
    _ZSTD: lambda file: zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True),
    b"\xfd7zXZ\0": lzma.LZMAFile,
    tuple(b"BZh%d1AY&SY" % level for level in range(1, 10)): bz2.BZ2File,
}


class _Measured(io.RawIOBase):
    """Counts what passes, and hashes it if there is a digest to compare with."""

    def __init__(self, file: BinaryIO, job: Job, head: bytes = b"") -> None:
        self._file, self._job, self._head = file, job, head
        self._count = 0
        self.hash = hashlib.sha256()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._head or self._file.read(len(buffer))
        self._head = b""
        self._count += len(data)
        if self._count > self._job.max_size:
            raise too_large(self._job)
        if self._job.source:
            self.hash.update(data)
        buffer[: len(data)] = data
        return len(data)


class _Forward:
    """What `tarfile` needs of a file. Its own stream mode copies too much."""

    def __init__(self, file: BinaryIO, lenient: bool) -> None:
        self._file, self._lenient = file, lenient
        self._position = 0

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        if position < self._position:
            raise EOFError("an entry points backwards")
        while position > self._position:
            gap = min(position - self._position, _BUFFER)
            (self.read if gap < tarfile.BLOCKSIZE else self.exactly)(gap)

    def exactly(self, size: int) -> bytes:
        data = self._file.read(size)
        self._position += size
        if len(data) < size:
            raise EOFError("it ends early")
        return data

    def read(self, size: int) -> bytes:
        """Some image builders leave out the last padding and the end marker. A digest vouches for those."""
        if not 0 <= size <= tars.MAX_HEADER:
            raise Refused(f"an entry's header has {size:,} bytes; the limit is {tars.MAX_HEADER:,}")
        if not self._lenient:
            return self.exactly(size)
        self._position += size
        return self._file.read(size).ljust(size, b"\0")


class Archive:
    def __init__(self, source: BinaryIO, job: Job) -> None:
        self._job = job
        head = source.read(16)
        self._streams = [_Measured(source, job, head)]
        for magic, decompressor in _DECOMPRESSORS.items():
            if head.startswith(magic):
                self._streams.append(_Measured(decompressor(io.BufferedReader(self._streams[0])), job))
        self._plain = io.BufferedReader(self._streams[-1], _BUFFER)
        self._file = _Forward(self._plain, lenient=job.source is not None)
        self._tar = tarfile.TarFile(fileobj=cast(BinaryIO, self._file), tarinfo=tars.Member, encoding="utf-8")

    def __iter__(self) -> Iterator[tarfile.TarInfo]:
        while member := self._tar.next():
            yield member
            cast(Any, self._tar).members.clear()
        while self._plain.read(_BUFFER):  # checksums come last
            pass
        found = [f"sha256:{stream.hash.hexdigest()}" for stream in self._streams]
        if self._job.source and self._job.source not in found:
            raise Refused(f"its digest is {found[0]}, not {self._job.source}")

    def reader(self, member: tarfile.TarInfo) -> Callable[[int], bytes]:
        """Reads the current member's content."""
        if member.sparse is not None and (file := self._tar.extractfile(member)):
            return file.read
        return self._file.exactly


def too_large(job: Job) -> Refused:
    return Refused(f"it unpacks to more than the limit of {job.max_size:,} bytes (DSEC_MAX_LAYER_SIZE)")
