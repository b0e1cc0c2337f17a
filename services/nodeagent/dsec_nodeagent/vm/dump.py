"""A saved guest: QEMU's migration stream, with as much of its memory as possible left to files.

QEMU writes every page of private memory, so by itself no two guests that load a stream would share one.
`sift` therefore drops the pages that the next QEMU will have anyway, and can move a block's pages to a file
for it to map. All of this blocks.
"""

import contextlib
import fcntl
import logging
import mmap
import os
import re
import struct
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

from dsec_nodeagent.vm.drives import owned, scratch

log = logging.getLogger(__name__)

PAGE = 4096
_EMPTY = bytes(PAGE)
_WORD = struct.Struct(">Q")
_ZERO, _SIZES, _DATA, _END, _SAME_BLOCK, _FLUSH = 0x02, 0x04, 0x08, 0x10, 0x20, 0x200
_RAM = b"\3ram\0\0\0\0\0\0\0\4"
"""The section's name, instance and version. Its number comes before."""
_ZERO_RUN = re.compile(rb"(?:.{6}[" + re.escape(bytes(range(0, 256, 16))) + rb"]\x22\0){0,4096}+", re.DOTALL)
_ZERO_RECORD = 9


class Dump(NamedTuple):
    stream: int
    files: Mapping[str, int]
    """What blocks of memory hold before the stream is loaded, by their names. Any other is zero."""
    held: Mapping[str, int] = {}
    """How many bytes of each block are in the stream."""

    def duplicate(self, closing: contextlib.ExitStack) -> "Dump":
        files = {name: owned(closing, os.dup(fd)) for name, fd in self.files.items()}
        return Dump(owned(closing, os.dup(self.stream)), files, self.held)


def memory_file(closing: contextlib.ExitStack, size: int) -> int:
    fd = owned(closing, os.memfd_create("guest-memory", os.MFD_ALLOW_SEALING | os.MFD_CLOEXEC))
    os.ftruncate(fd, size)
    return fd


def seal(fd: int) -> None:
    """QEMU opens a memory file for writing even to map it privately. From now on nobody can change it."""
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)


def of_stream(closing: contextlib.ExitStack, directory: Path, stream: int, present: Mapping[str, int]) -> Dump:
    target = scratch(closing, directory)
    return Dump(target, present, sift(stream, target, present, {}))


def for_sharing(closing: contextlib.ExitStack, directory: Path, dump: Dump, blocks: Mapping[str, int]) -> Dump:
    """Move the well-used blocks to files. Not the others: reading a hole in such a file fills it for good."""
    used = {
        name: size for name, size in blocks.items() if name not in dump.files and dump.held.get(name, 0) > size // 4
    }
    moved = {name: memory_file(closing, size) for name, size in used.items()}
    target = scratch(closing, directory)
    sift(dump.stream, target, dump.files, moved)
    for fd in moved.values():
        seal(fd)
    return Dump(target, {name: owned(closing, os.dup(fd)) for name, fd in dump.files.items()} | moved)


class _Page(NamedTuple):
    block: bytes
    offset: int
    data: bytes
    """Empty for zeros."""


def sift(source: int, target: int, present: Mapping[str, int], moved: Mapping[str, int]) -> Counter[str]:
    """Copy a stream without what the files `present` hold, and without the blocks `moved`, which go to those files.

    Returns how many bytes of each block the copy holds.
    A stream that cannot be read is copied whole: QEMU may still load it, and it then overwrites those files' pages.
    """
    with mmap.mmap(source, 0, prot=mmap.PROT_READ) as stream, open(os.dup(target), "wb", 1 << 20) as output:
        try:
            return _Sieve(stream, output, present, moved).run()
        except (ValueError, IndexError, struct.error) as error:
            log.warning("a guest's memory cannot be shared, for this QEMU's stream is not as expected: %s", error)
            output.seek(0)
            output.truncate()
            output.write(stream)
            return Counter()


class _Sieve:
    def __init__(self, stream: mmap.mmap, output: BinaryIO, present: Mapping[str, int], moved: Mapping[str, int]):
        self._stream, self._output = stream, output
        self._present = {name.encode(): fd for name, fd in present.items()}
        self._moved = {name.encode(): fd for name, fd in moved.items()}
        self._sizes: dict[bytes, int] = {}
        self._reached: dict[bytes, int] = {}
        self._kept: Counter[bytes] = Counter()
        self._block = b""
        self._at = 0

    def _take(self, size: int) -> bytes:
        self._at += size
        if len(data := self._stream[self._at - size : self._at]) < size:
            raise ValueError("it is cut short")
        return data

    def _word(self) -> int:
        return int.from_bytes(self._take(8))

    def _name(self) -> bytes:
        return self._take(self._take(1)[0])

    def run(self) -> Counter[str]:
        stream = self._stream
        if (start := stream.find(_RAM, 0, PAGE)) < 0:
            raise ValueError("it has no memory section")
        number, self._at = stream[start - 4 : start], start + len(_RAM)
        if (total := self._word()) % PAGE != _SIZES:
            raise ValueError("it does not list its blocks")
        while sum(self._sizes.values()) < total - _SIZES:
            name = self._name()
            self._sizes[name] = self._word()
            self._word()  # its address, because shared memory is left out
        self._output.write(stream[: self._at])
        while True:
            for page in self._pages():
                self._place(page)
            self._output.write(_WORD.pack(_END))
            # The section's footer; then a further part of it, or its last.
            if stream[self._at : self._at + 10] not in [b"~" + number + kind + number for kind in (b"\2", b"\3")]:
                break
            self._output.write(self._take(10))
        if stream[self._at - 8 : self._at + 5] != _WORD.pack(_END) + b"~" + number:
            raise ValueError("its memory section has other parts")
        self._output.write(stream[self._at :])
        return Counter({name.decode(errors="replace"): count * PAGE for name, count in self._kept.items()})

    def _pages(self) -> Iterator[_Page]:
        while (word := self._word()) != _END:
            offset, flags = word - word % PAGE, word % PAGE & ~_SAME_BLOCK
            if word == _FLUSH:
                self._output.write(_WORD.pack(word))
                continue
            if not word & _SAME_BLOCK:
                self._block = self._name()
            if flags not in (_ZERO, _DATA) or offset >= self._sizes.get(self._block, 0):
                raise ValueError(f"it has the record {word:#x}")
            data = self._take(PAGE) if flags == _DATA else self._take(1).strip(b"\0") * PAGE
            if not data and self._is_fresh(offset) and self._block not in self._present:
                self._skip_zeros(offset)
            else:
                yield _Page(self._block, offset, data)

    def _is_fresh(self, offset: int) -> bool:
        """A page that a device wrote while the guest was saved comes again. Other blocks start as ROMs."""
        return self._block.startswith((b"base", b"rest")) and offset >= self._reached.get(self._block, 0)

    def _skip_zeros(self, offset: int) -> None:
        run = _ZERO_RUN.match(self._stream, self._at)
        assert run
        count = (run.end() - self._at) // _ZERO_RECORD
        if count and _WORD.unpack_from(self._stream, run.end() - _ZERO_RECORD)[0] // PAGE == offset // PAGE + count:
            self._at, offset = run.end(), offset + count * PAGE
        self._reached[self._block] = offset + PAGE

    def _place(self, page: _Page) -> None:
        block, offset, data = page
        if fresh := self._is_fresh(offset):
            self._reached[block] = offset + PAGE
        if block in self._moved:
            os.pwrite(self._moved[block], data or _EMPTY, offset)
        elif not (
            fresh and block in self._present and os.pread(self._present[block], PAGE, offset) == (data or _EMPTY)
        ):
            self._kept[block] += bool(data)
            head = _WORD.pack(offset | (_DATA if data else _ZERO))
            self._output.writelines((head, bytes([len(block)]), block, data or b"\0"))
