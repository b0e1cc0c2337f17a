"""A directory or a tar file on the caller's machine, as a stream of tar bytes."""

import contextlib
import os
import stat
import sys
import tarfile
from collections.abc import Generator, Iterator
from pathlib import Path

from dsec_schemas.errors import InvalidRequest
from dsec_schemas.wire import CHUNK

_TYPES = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
}
"""Sockets and devices are left out: they mean nothing in a sandbox."""


def file_pieces(path: Path) -> Generator[bytes, None, None]:
    with open(path, "rb") as file:
        while piece := file.read(CHUNK):
            yield piece


def directory_size(root: Path) -> int:
    """About the length of `directory_pieces`."""
    sizes = (status.st_size if stat.S_ISREG(status.st_mode) else 0 for _, _, status in _walk(root))
    return sum(size + -size % tarfile.BLOCKSIZE + tarfile.BLOCKSIZE for size in sizes)


def directory_pieces(root: Path) -> Generator[bytes, None, None]:
    """What `root` holds, owned by root and in order of name. Links are packed as links."""
    buffer = bytearray()
    for part in _tar(root):
        buffer += part
        if len(buffer) >= CHUNK:
            yield bytes(buffer[:CHUNK])
            del buffer[:CHUNK]
    yield bytes(buffer)


def _walk(root: Path) -> Iterator[tuple[str, str, os.stat_result]]:
    def entries(path: str, prefix: str) -> list[tuple[str, str]]:
        return [(f"{path}/{name}", prefix + name) for name in sorted(os.listdir(path), reverse=True)]

    pending = entries(str(root), "")
    while pending:
        path, name = pending.pop()
        status = os.lstat(path)
        if stat.S_IFMT(status.st_mode) in _TYPES:
            yield path, name, status
        if stat.S_ISDIR(status.st_mode):
            pending += entries(path, f"{name}/")


def _tar(root: Path) -> Iterator[bytes]:
    first_names: dict[tuple[int, int], str] = {}
    for path, name, status in _walk(root):
        member = tarfile.TarInfo(name)
        member.type = _TYPES[stat.S_IFMT(status.st_mode)]
        member.mode, member.mtime = stat.S_IMODE(status.st_mode), int(status.st_mtime)
        if member.issym():
            member.linkname = os.readlink(path)
        else:
            member.pax_headers = _xattrs(path)
        if member.isreg():
            first = first_names.setdefault((status.st_dev, status.st_ino), name) if status.st_nlink > 1 else name
            if first == name:
                member.size = status.st_size
            else:
                member.type, member.linkname = tarfile.LNKTYPE, first
        yield member.tobuf(tarfile.PAX_FORMAT, "utf-8")
        if member.size:
            yield from _content(path, member.size)
    yield bytes(2 * tarfile.BLOCKSIZE)


def _content(path: str, size: int) -> Iterator[bytes]:
    with open(path, "rb", buffering=0) as file:
        left = size
        while left:
            if not (piece := file.read(min(left, CHUNK))):
                raise InvalidRequest(f"{path} shrank while it was being packed")
            left -= len(piece)
            yield piece
    yield bytes(-size % tarfile.BLOCKSIZE)


def _xattrs(path: str) -> dict[str, str]:
    """Not those that describe the caller's own machine, such as its security labels."""
    found = {}
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            for name in os.listxattr(path):
                if name.startswith("user.") or name == "security.capability":
                    found[f"SCHILY.xattr.{name}"] = os.getxattr(path, name).decode("utf-8", "surrogateescape")
    return found
