"""A directory or a tar file on the caller's machine, as a stream of tar bytes."""

import contextlib
import functools
import os
import stat
import sys
import tarfile
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from dsec_schemas.errors import InvalidRequest
from dsec_schemas.wire import CHUNK

_TYPES = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
}
"""Sockets and devices are left out: they mean nothing in a sandbox."""

FirstNames = dict[tuple[int, int], str]
"""Of the files with several links, by device and inode."""


class Item(NamedTuple):
    """One entry of a tar."""

    member: tarfile.TarInfo
    content: Callable[[], Iterable[bytes]] = tuple
    path: str | None = None
    """Where it is on this machine."""


def file_pieces(path: Path) -> Generator[bytes, None, None]:
    with open(path, "rb") as file:
        while piece := file.read(CHUNK):
            yield piece


def directory_size(root: Path) -> int:
    """About the length of `directory_pieces`."""
    sizes = (status.st_size if stat.S_ISREG(status.st_mode) else 0 for _, _, status in walk(root))
    return sum(size + -size % tarfile.BLOCKSIZE + tarfile.BLOCKSIZE for size in sizes)


def directory_pieces(root: Path) -> Generator[bytes, None, None]:
    """What `root` holds, owned by root and in order of name. Links are packed as links."""
    first_names = FirstNames()
    return pieces(item(path, name, status, first_names) for path, name, status in walk(root))


def pieces(items: Iterable[Item]) -> Generator[bytes, None, None]:
    buffer = bytearray()
    for part in _tar(items):
        buffer += part
        while len(buffer) >= CHUNK:
            yield bytes(buffer[:CHUNK])
            del buffer[:CHUNK]
    yield bytes(buffer)


def walk(root: Path, skip: Callable[[str], bool] = lambda name: False) -> Iterator[tuple[str, str, os.stat_result]]:
    """Each path, its name below `root`, and its status. A directory comes before what it holds."""

    def entries(path: str, prefix: str) -> list[tuple[str, str]]:
        return [(f"{path}/{name}", prefix + name) for name in sorted(os.listdir(path), reverse=True)]

    pending = entries(str(root), "")
    while pending:
        path, name = pending.pop()
        if skip(name):
            continue
        status = os.lstat(path)
        if stat.S_IFMT(status.st_mode) in _TYPES:
            yield path, name, status
        if stat.S_ISDIR(status.st_mode):
            pending += entries(path, f"{name}/")


def item(path: str, name: str, status: os.stat_result, first_names: FirstNames) -> Item:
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
    return Item(member, functools.partial(_content, path, member.size), path)


def _tar(items: Iterable[Item]) -> Iterator[bytes]:
    for member, content, _ in items:
        yield member.tobuf(tarfile.PAX_FORMAT, "utf-8")
        if member.size and member.isreg():
            yield from content()
            yield bytes(-member.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)


def _content(path: str, size: int) -> Iterator[bytes]:
    with open(path, "rb", buffering=0) as file:
        while size:
            if not (piece := file.read(min(size, CHUNK))):
                raise InvalidRequest(f"{path} shrank while it was being packed")
            size -= len(piece)
            yield piece


def _xattrs(path: str) -> dict[str, str]:
    """Not those that describe the caller's own machine, such as its security labels."""
    found = {}
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            for name in os.listxattr(path):
                if name.startswith("user.") or name == "security.capability":
                    found[f"SCHILY.xattr.{name}"] = os.getxattr(path, name).decode("utf-8", "surrogateescape")
    return found
