"""Walking two mounted stacks side by side."""

import contextlib
import fnmatch
import os
import re
import stat
from collections.abc import Callable, Iterator
from typing import NamedTuple

from dsec_nodeagent.changes import Refused

MAX_DEPTH = 200
OPEN = os.O_RDONLY | os.O_NOFOLLOW | os.O_NOATIME


class Change(NamedTuple):
    letter: str
    """A, M or D; or P for a directory that is only on the way to a change."""
    path: str
    parent: int
    name: str
    info: os.stat_result | None
    old_parent: int | None


def lstat(parent: int | None, name: str) -> os.stat_result | None:
    try:
        return None if parent is None else os.lstat(name, dir_fd=parent)
    except FileNotFoundError:
        return None


def is_dir(info: os.stat_result | None) -> bool:
    return info is not None and stat.S_ISDIR(info.st_mode)


def xattrs(parent: int, name: str) -> dict[str, bytes]:
    os.fchdir(parent)  # these calls take no directory, and a link cannot be opened
    return {key: os.getxattr(name, key, follow_symlinks=False) for key in os.listxattr(name, follow_symlinks=False)}


def _same(old: int, new: int, name: str, before: os.stat_result, after: os.stat_result) -> bool:
    """Times can be forged, so equal attributes are no proof."""
    fields = ["st_mode", "st_uid", "st_gid"] + ["st_size", "st_mtime_ns"] * (not is_dir(after))
    if any(getattr(before, field) != getattr(after, field) for field in fields):
        return False
    if xattrs(old, name) != xattrs(new, name):
        return False
    if stat.S_ISLNK(after.st_mode):
        return os.readlink(name, dir_fd=old) == os.readlink(name, dir_fd=new)
    if not stat.S_ISREG(after.st_mode):
        return True
    if after.st_nlink > before.st_nlink or after.st_size > after.st_blocks * 512 + (1 << 30):
        return False  # a new link needs its file beside it; and a huge hole is not worth reading
    with open(os.open(name, OPEN, dir_fd=old), "rb") as one, open(os.open(name, OPEN, dir_fd=new), "rb") as other:
        return all(block == other.read(len(block)) for block in iter(lambda: one.read(1 << 20), b""))


def walk(old: int | None, new: int, hints: list[int] | None, path: str, skip: re.Pattern[str]) -> Iterator[Change]:
    """`hints` are this directory in the layers that differ. None means that anything in it may have changed."""
    if path.count("/") > MAX_DEPTH:
        raise Refused(f"directories nest more than {MAX_DEPTH} deep under {path[:200]!r}")
    places = [new] if old is None else [old, new] if hints is None else hints
    for name in sorted({name for fd in places for name in os.listdir(fd)}):
        full, before, after = f"{path}/{name}", lstat(old, name), lstat(new, name)
        if skip.match(full) or (after and stat.S_ISSOCK(after.st_mode)):
            continue
        if not after:
            if before:
                yield Change("D", full, new, name, None, old)
            continue
        letter = "A" if old is None or not before else "P" if _same(old, new, name, before, after) else "M"
        if letter != "P" or is_dir(after):
            yield Change(letter, full, new, name, after, old)
        if is_dir(after):
            with contextlib.ExitStack() as stack:

                def enter(parent: int | None, name: str = name, stack: contextlib.ExitStack = stack) -> int:
                    stack.callback(os.close, fd := os.open(name, OPEN, dir_fd=parent))
                    return fd

                inner = None if hints is None else _hints(hints, name, enter)
                yield from walk(enter(old) if is_dir(before) else None, enter(new), inner, full, skip)


def _hints(parents: list[int], name: str, enter: Callable[[int], int]) -> list[int] | None:
    found = {parent: info for parent in parents if (info := lstat(parent, name))}
    if not all(map(is_dir, found.values())):
        return None
    hints = [enter(parent) for parent in found]
    marks = {"trusted.overlay.opaque", "trusted.overlay.redirect"}
    return None if any(marks.intersection(os.listxattr(fd)) for fd in hints) else hints


def pattern(globs: list[str]) -> re.Pattern[str]:
    """A pattern that does not start with a slash matches at any depth."""
    globs = [glob.rstrip("/") if glob.startswith("/") else f"*/{glob.rstrip('/')}" for glob in globs]
    return re.compile("|".join(map(fnmatch.translate, globs)) or "(?!)")
