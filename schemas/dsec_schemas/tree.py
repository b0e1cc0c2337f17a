"""A file or a directory tree as one stream, for uploads and downloads. Both ends run this code.

The stream is a header for each entry, followed by its name and then by a file's bytes or a link's target.
A directory's entries follow it, up to an END header. Names are single path components, and `unpack` opens
each from its parent's descriptor without following links, so no stream can write outside its target.

The launcher forks with this module loaded, so it imports next to nothing.
"""

from __future__ import annotations

import errno
import os
import stat
import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

HEADER = struct.Struct("<IIIqQH")
"""Type and mode, owner, group, time of change in nanoseconds, size, length of the name."""

END = bytes(HEADER.size)
MAX_DEPTH = 200
BLOCK = 480 * 1024

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY


def header(name: bytes, info: os.stat_result) -> bytes:
    mtime = max(-(2**63), min(info.st_mtime_ns, 2**63 - 1))
    return HEADER.pack(info.st_mode, info.st_uid, info.st_gid, mtime, info.st_size, len(name)) + name


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise OSError(errno.ELOOP, f"directories nest more than {MAX_DEPTH} deep")


def pack(path: bytes, anonymous: bool = False) -> Iterator[bytes]:
    """The stream of `path`. Links below it stay links; sockets, pipes and devices below it are left out.

    An `anonymous` stream has no times and no owners, so it is the same for every copy of a tree.
    """
    mode = os.stat(path).st_mode
    if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
        raise OSError(errno.EINVAL, "neither a regular file nor a directory", os.fsdecode(path))
    yield from _pack(os.open(path, os.O_RDONLY | os.O_NONBLOCK), os.path.basename(path), 0, anonymous)


def _pack(fd: int, name: bytes, depth: int, anonymous: bool) -> Iterator[bytes]:
    try:
        _check_depth(depth)
        info = os.fstat(fd)
        yield (
            b"%d %d %s\0" % (info.st_mode, stat.S_ISREG(info.st_mode) * info.st_size, name * (depth > 0))
            if anonymous
            else header(name, info)
        )
        if not stat.S_ISDIR(info.st_mode):
            left = info.st_size
            while left:
                if not (block := os.read(fd, min(left, BLOCK))):
                    raise OSError(errno.EAGAIN, "the file shrank while it was read", os.fsdecode(name))
                left -= len(block)
                yield block
            return
        with os.scandir(fd) as entries:
            for entry in sorted(entries, key=lambda entry: entry.name):
                child = os.fsencode(entry.name)
                if entry.is_symlink():
                    target = os.readlink(child, dir_fd=fd)
                    yield HEADER.pack(stat.S_IFLNK, 0, 0, 0, len(target), len(child)) + child + target
                elif entry.is_file() or entry.is_dir():
                    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
                    yield from _pack(os.open(child, flags, dir_fd=fd), child, depth + 1, anonymous)
        yield END
    finally:
        os.close(fd)


def unpack(read: Callable[[int], bytes], target: bytes, name: bytes | None = None) -> None:
    """Make `target` what the stream holds. A directory merges into one that is there.

    A file aimed at a directory goes inside it, as `name`, or else under the name in the stream.
    `read(n)` returns n bytes, or fewer at the end.
    """

    def take(size: int) -> bytes:
        if len(data := read(size)) < size:
            raise OSError(errno.EPIPE, "the transfer ended early")
        return data

    def entry() -> tuple[int, int, int, bytes]:
        mode, _, _, mtime, size, length = HEADER.unpack(take(HEADER.size))
        return mode, mtime, size, take(length)

    def finish(fd: int, mode: int, mtime: int) -> None:
        os.fchmod(fd, mode & 0o777)
        os.utime(fd, ns=(mtime, mtime))

    def write_file(parent: int, name: bytes, mode: int, mtime: int, size: int) -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        spare = None
        try:
            fd = os.open(name, flags, 0o600, dir_fd=parent)
        except FileExistsError:  # the old file stays whole until the new one is
            spare = b".dsec-" + os.urandom(8).hex().encode()
            fd = os.open(spare, flags, 0o600, dir_fd=parent)
        try:
            while size:
                block = memoryview(take(min(size, BLOCK)))
                size -= len(block)
                while block:
                    block = block[os.write(fd, block) :]
            finish(fd, mode, mtime)
            if spare:
                os.rename(spare, name, src_dir_fd=parent, dst_dir_fd=parent)
        except BaseException:
            os.unlink(spare or name, dir_fd=parent)
            raise
        finally:
            os.close(fd)

    def fill(fd: int, depth: int) -> None:
        _check_depth(depth)
        while True:
            mode, mtime, size, name = entry()
            if not mode:
                return
            _check_name(name)
            if stat.S_ISREG(mode):
                write_file(fd, name, mode, mtime, size)
            elif stat.S_ISLNK(mode) and size < 4096:
                if not (link := take(size)) or b"\0" in link:
                    raise OSError(errno.EINVAL, "the stream holds a link with a malformed target")
                _clear(fd, name)
                os.symlink(link, name, dir_fd=fd)
            elif stat.S_ISDIR(mode):
                if not _clear(fd, name):
                    os.mkdir(name, 0o700, dir_fd=fd)
                child = os.open(name, _DIRECTORY | os.O_NOFOLLOW, dir_fd=fd)
                try:
                    fill(child, depth + 1)
                    finish(child, mode, mtime)
                finally:
                    os.close(child)
            else:
                raise OSError(errno.EINVAL, "the stream holds an entry of unknown type")

    mode, mtime, size, own_name = entry()
    target = os.path.realpath(target) if not target.endswith(b"/") else target
    existed = os.path.isdir(target)
    if stat.S_ISDIR(mode) or existed or target.endswith(b"/"):
        directory, name = target, name or own_name
    else:
        directory, name = os.path.split(target)
    os.makedirs(directory, exist_ok=True)
    top = os.open(directory, _DIRECTORY)
    try:
        if stat.S_ISDIR(mode):
            fill(top, 0)
            if not existed:
                finish(top, mode, mtime)
        else:
            _check_name(name)
            write_file(top, name, mode, mtime, size)
    finally:
        os.close(top)


def _check_name(name: bytes) -> None:
    if name in (b"", b".", b"..") or b"/" in name or b"\0" in name:
        raise OSError(errno.EINVAL, "the stream holds a name that is not one path component")


def _clear(parent: int, name: bytes) -> bool:
    """Remove what has this name, unless it is a directory. Says whether one is there."""
    try:
        if stat.S_ISDIR(os.lstat(name, dir_fd=parent).st_mode):
            return True
        os.unlink(name, dir_fd=parent)
    except FileNotFoundError:
        pass
    return False
