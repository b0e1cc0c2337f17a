"""The file call `watch`: inotify on a directory. See `dsec_schemas.details`."""

from __future__ import annotations

import contextlib
import errno
import os
import select
import struct

from dsec_common import linux
from dsec_nodeagent.launcher.details import Describer, walk
from dsec_schemas.details import LENGTH, MAX_UNREAD, NOW

MODIFY, ATTRIB, MOVED_FROM, MOVED_TO, CREATE, DELETE, DELETE_SELF = 2, 4, 0x40, 0x80, 0x100, 0x200, 0x400
OVERFLOW, IGNORED, ONLYDIR, DONT_FOLLOW, ISDIR = 0x4000, 0x8000, 1 << 24, 1 << 25, 1 << 30
_EVENTS = {
    CREATE: "create",
    MOVED_TO: "create",
    MODIFY: "write",
    ATTRIB: "chmod",
    MOVED_FROM: "rename",
    DELETE: "remove",
}
_MASK = sum(_EVENTS)
_HEADER = struct.Struct("iIII")


class Watcher:
    def __init__(self, top: bytes, recursive: bool, describer: Describer) -> None:
        self._top, self._recursive, self._describer = top, recursive, describer
        self._fd = linux.check(linux.libc.inotify_init1(os.O_NONBLOCK), "inotify")
        self._directories: dict[int, bytes] = {}
        self._unread = bytearray()
        self._found: list[set[bytes]] = [set(), set()]
        """What a walk announced during the last read and this one. The kernel may have queued its creation too."""
        self._add(b"", DELETE_SELF)
        if recursive:
            self._add_below(b"", announce=False)

    def _add(self, name: bytes, flags: int) -> None:
        path = os.path.join(self._top, name)
        number = linux.libc.inotify_add_watch(self._fd, path, _MASK | ONLYDIR | flags)
        self._directories[linux.check(number, os.fsdecode(path))] = name

    def _add_inner(self, name: bytes) -> None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            self._add(name, DONT_FOLLOW)

    def _add_below(self, name: bytes, announce: bool) -> None:
        """A new directory may have been filled before it was watched."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            for inner, is_directory in walk(os.path.join(self._top, name), float("inf")):
                if is_directory:
                    self._add_inner(os.path.join(name, inner))
                if announce:
                    self._note("create", os.path.join(name, inner))
                    self._found[-1].add(os.path.join(name, inner))

    def _drop(self, name: bytes) -> None:
        for number, other in list(self._directories.items()):
            if (other + b"/").startswith(name + b"/"):
                linux.libc.inotify_rm_watch(self._fd, number)  # it fails only if the watch has gone already
                del self._directories[number]

    def _note(self, event: str, name: bytes) -> None:
        path = os.path.join(self._top, name)
        try:
            self._unread += self._describer.record(path, name or b".", event, gone=event in ("remove", "rename"))
        except OSError:
            self._unread += self._describer.record(path, name, event, gone=True)

    def _take(self, number: int, mask: int, name: bytes) -> None:
        if mask & OVERFLOW or len(self._unread) > MAX_UNREAD:
            raise OSError(errno.ENOMEM, "files changed faster than the changes were read")
        if mask & IGNORED:
            self._directories.pop(number, None)
        elif mask & DELETE_SELF:
            self._note("remove", b"")
        elif name and number in self._directories:
            name = os.path.join(self._directories[number], name)
            if mask & (CREATE | DELETE | MOVED_FROM) and (found := [names for names in self._found if name in names]):
                for names in found:
                    names.remove(name)
                if mask & CREATE:
                    return
            self._note(_EVENTS[mask & _MASK & -(mask & _MASK)], name)
            if self._recursive and mask & ISDIR and mask & MOVED_FROM:
                self._drop(name)
            elif self._recursive and mask & ISDIR and mask & (CREATE | MOVED_TO):
                self._add_inner(name)
                self._add_below(name, announce=True)

    def _drain(self) -> None:
        """All that the kernel has queued by default fits in one read."""
        with contextlib.suppress(BlockingIOError):
            data, offset = os.read(self._fd, 5 << 20), 0
            self._found = [self._found[-1], set()]
            while offset < len(data):
                number, mask, _, length = _HEADER.unpack_from(data, offset)
                offset += _HEADER.size + length
                self._take(number, mask, data[offset - length : offset].rstrip(b"\0"))

    def serve(self) -> None:
        """Until the input ends."""
        asked = b""
        with open(1, "wb", closefd=False) as output:
            while True:
                if 0 in select.select([0, self._fd], [], [])[0] and not (asked := os.read(0, 1)):
                    return
                self._drain()
                if asked == NOW or (asked and self._unread):
                    output.write(LENGTH.pack(len(self._unread)) + self._unread)
                    output.flush()
                    asked, self._unread = b"", bytearray()
