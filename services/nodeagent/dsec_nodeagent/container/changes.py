"""A program that prints what differs between two stacks of layers: as a list, or as an OCI layer tar.

A writable layer is no portable diff by itself, for overlayfs marks a renamed directory instead of copying it.
So this mounts both stacks read-only and compares them, looking only where the layers that they do not share
have something. It runs as the host's root on files that a sandbox made, so the sandbox must stand still, and
it opens each name from its parent's descriptor without following links.
"""

import contextlib
import fnmatch
import json
import os
import re
import shutil
import stat
import sys
import tarfile
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

from dsec_common import linux

MAX_DEPTH = 200
REFUSED = 3
PLATFORM = ("/dev", "/proc", "/sys", "/etc/hosts", "/etc/hostname", "/etc/resolv.conf")
_OPEN = os.O_RDONLY | os.O_NOFOLLOW | os.O_NOATIME
_TYPES = {stat.S_IFDIR: tarfile.DIRTYPE, stat.S_IFLNK: tarfile.SYMTYPE, stat.S_IFIFO: tarfile.FIFOTYPE}


class Refused(Exception):
    pass


class Change(NamedTuple):
    letter: str
    """A, M or D; or P for a directory that is only on the way to a change."""
    path: str
    parent: int
    name: str
    info: os.stat_result | None


def _mount(name: str, layers: list[str]) -> int:
    os.makedirs(f"{name}/0")
    for number, layer in enumerate(layers, 1):  # short names, since the options must fit in a page
        os.symlink(layer, f"{name}/{number}")
    lower = ":".join(map(str, range(len(layers), -1, -1)))
    with contextlib.chdir(name):
        options = f"lowerdir={lower},redirect_dir=follow,metacopy=off,index=off,xino=on"
        linux.mount("overlay", ".", "overlay", linux.MS_RDONLY | linux.MS_NODEV | linux.MS_NOSUID, options)
    return os.open(name, _OPEN)


def _lstat(parent: int | None, name: str) -> os.stat_result | None:
    try:
        return None if parent is None else os.lstat(name, dir_fd=parent)
    except FileNotFoundError:
        return None


def _is_dir(info: os.stat_result | None) -> bool:
    return info is not None and stat.S_ISDIR(info.st_mode)


def _xattrs(parent: int, name: str) -> dict[str, bytes]:
    path = f"/proc/self/fd/{parent}/{name}"
    return {key: os.getxattr(path, key, follow_symlinks=False) for key in os.listxattr(path, follow_symlinks=False)}


def _same(old: int, new: int, name: str, before: os.stat_result, after: os.stat_result) -> bool:
    """Times can be forged, so equal attributes are no proof."""
    fields = ["st_mode", "st_uid", "st_gid"] + ["st_size", "st_mtime_ns"] * (not _is_dir(after))
    if any(getattr(before, field) != getattr(after, field) for field in fields):
        return False
    if _xattrs(old, name) != _xattrs(new, name):
        return False
    if stat.S_ISLNK(after.st_mode):
        return os.readlink(name, dir_fd=old) == os.readlink(name, dir_fd=new)
    if not stat.S_ISREG(after.st_mode):
        return True
    if after.st_nlink > before.st_nlink or after.st_size > after.st_blocks * 512 + (1 << 30):
        return False  # a new link needs its file beside it; and a huge hole is not worth reading
    with open(os.open(name, _OPEN, dir_fd=old), "rb") as one, open(os.open(name, _OPEN, dir_fd=new), "rb") as other:
        return all(block == other.read(len(block)) for block in iter(lambda: one.read(1 << 20), b""))


def walk(old: int | None, new: int, hints: list[int] | None, path: str, skip: re.Pattern[str]) -> Iterator[Change]:
    """`hints` are this directory in the layers that differ. None means that anything in it may have changed."""
    if path.count("/") > MAX_DEPTH:
        raise Refused(f"directories nest more than {MAX_DEPTH} deep under {path[:200]!r}")
    places = [new] if old is None else [old, new] if hints is None else hints
    for name in sorted({name for fd in places for name in os.listdir(fd)}):
        full, before, after = f"{path}/{name}", _lstat(old, name), _lstat(new, name)
        if skip.match(full) or (after and stat.S_ISSOCK(after.st_mode)):
            continue
        if not after:
            if before:
                yield Change("D", full, new, name, None)
            continue
        letter = "A" if old is None or not before else "P" if _same(old, new, name, before, after) else "M"
        if letter != "P" or _is_dir(after):
            yield Change(letter, full, new, name, after)
        if _is_dir(after):
            with contextlib.ExitStack() as stack:

                def enter(parent: int | None, name: str = name, stack: contextlib.ExitStack = stack) -> int:
                    stack.callback(os.close, fd := os.open(name, _OPEN, dir_fd=parent))
                    return fd

                inner = None if hints is None else _hints(hints, name, enter)
                yield from walk(enter(old) if _is_dir(before) else None, enter(new), inner, full, skip)


def _hints(parents: list[int], name: str, enter: Callable[[int], int]) -> list[int] | None:
    found = {parent: info for parent in parents if (info := _lstat(parent, name))}
    if not all(map(_is_dir, found.values())):
        return None
    hints = [enter(parent) for parent in found]
    marks = {"trusted.overlay.opaque", "trusted.overlay.redirect"}
    return None if any(marks.intersection(os.listxattr(fd)) for fd in hints) else hints


def _pack(changes: Iterator[Change], output: BinaryIO) -> None:
    links: dict[tuple[int, int], str] = {}
    for change in changes:
        if change.name.startswith(".wh."):
            raise Refused(f"a layer cannot hold {change.path!r}: a name that starts with .wh. marks a deletion")
        member, info = tarfile.TarInfo(change.path[1:]), change.info
        if info is None:
            member.name = f"{member.name.removesuffix(change.name)}.wh.{change.name}"
        elif (kind := stat.S_IFMT(info.st_mode)) in _TYPES or kind == stat.S_IFREG:
            member.mode, member.uid, member.gid = stat.S_IMODE(info.st_mode), info.st_uid, info.st_gid
            member.mtime = info.st_mtime_ns // 10**9
            member.pax_headers = {
                f"SCHILY.xattr.{key}": os.fsdecode(value) for key, value in _xattrs(change.parent, change.name).items()
            } | ({"mtime": f"{member.mtime}.{info.st_mtime_ns % 10**9:09}"} if member.mtime > 0 else {})
            if kind != stat.S_IFREG:
                member.type = _TYPES[kind]
                member.linkname = os.readlink(change.name, dir_fd=change.parent) if member.issym() else ""
            elif (
                info.st_nlink > 1
                and (first := links.setdefault((info.st_dev, info.st_ino), member.name)) != member.name
            ):
                member.type, member.linkname = tarfile.LNKTYPE, first
            else:
                member.size = info.st_size
        else:
            continue
        output.write(member.tobuf())
        if member.size:
            with open(os.open(change.name, _OPEN, dir_fd=change.parent), "rb", buffering=0) as file:
                shutil.copyfileobj(file, output, 1 << 20)
            output.write(bytes(-member.size % tarfile.BLOCKSIZE))
    output.write(bytes(2 * tarfile.BLOCKSIZE))


def _pattern(excluded: list[str]) -> re.Pattern[str]:
    """A pattern that does not start with a slash matches at any depth."""
    globs = [glob.rstrip("/") if glob.startswith("/") else f"*/{glob.rstrip('/')}" for glob in excluded]
    return re.compile("|".join(map(fnmatch.translate, [*PLATFORM, *globs])))


def main() -> None:
    kind, scratch, old, new, excluded = json.load(sys.stdin)
    linux.unshare(linux.CLONE_NEWNS)
    linux.mount("", "/", flags=linux.MS_REC | linux.MS_PRIVATE)
    linux.mount("scratch", scratch, "tmpfs")
    os.chdir(scratch)
    hints = [os.open(layer, _OPEN) for layer in set(old) ^ set(new)]
    changes = walk(_mount("old", old), _mount("new", new), hints, "", _pattern(excluded))
    try:
        with open(1, "wb", buffering=1 << 20) as output:
            if kind == "pack":
                _pack(changes, output)
            else:
                output.writelines(os.fsencode(f"{c.letter}{c.path}\0") for c in changes if c.letter != "P")
    except Refused as error:
        print(error, file=sys.stderr)
        sys.exit(REFUSED)


if __name__ == "__main__":
    main()
