"""Looking into a layer's metadata without mounting it."""

import stat
from collections.abc import Callable, Iterator
from typing import NamedTuple

from dsec_imagefs import erofs
from dsec_imagefs.erofs import BLOCK, DIRENT, INODE, SLOT, Inode, round_up

_FORMATS = {number: kind for kind, number in erofs.FILE_TYPES.items()}


class Entry(NamedTuple):
    number: int
    kind: int
    """`stat.S_IFDIR` or the like."""


class Metadata:
    """Reads what `write.serialize` wrote. Inodes come without `children`: ask for `entries`."""

    def __init__(self, read: Callable[[int, int], bytes]) -> None:
        self._read = read
        _, _, root, _, _, first_block = erofs.SUPER.unpack(read(erofs.SUPER_OFFSET, erofs.SUPER.size))
        self.root: int = root
        self._start: int = first_block * BLOCK

    def inode(self, number: int) -> Inode:
        inode, content = self._inode(number)
        if stat.S_ISLNK(inode.mode):
            inode.target = self._read(content, inode.size)
        return inode

    def entries(self, number: int) -> dict[bytes, Entry]:
        inode, content = self._inode(number)
        data = self._read(content, inode.size)
        found = {}
        for start in range(0, len(data), BLOCK):
            block = data[start : start + BLOCK].rstrip(b"\0")
            records = list(DIRENT.iter_unpack(block[: DIRENT.unpack_from(block)[1]]))
            ends = [record[1] for record in records[1:]] + [len(block)]
            for (child, position, kind), end in zip(records, ends, strict=True):
                found[block[position:end]] = Entry(child, _FORMATS[kind])
        del found[b"."], found[b".."]
        return found

    def walk(self) -> Iterator[tuple[bytes, int, Inode]]:
        """Path, number and inode of everything, parents first. The root's path is empty."""
        pending = [(b"", self.root)]
        while pending:
            path, number = pending.pop()
            inode = self.inode(number)
            yield path, number, inode
            if inode.is_dir:
                prefix = path + b"/" if path else b""
                pending += [(prefix + name, entry.number) for name, entry in self.entries(number).items()][::-1]

    def _inode(self, number: int) -> tuple[Inode, int]:
        """Also where its content starts."""
        offset = self._start + number * SLOT
        form, words, mode, size, address, _, uid, gid, seconds, nanoseconds, links = INODE.unpack(
            self._read(offset, INODE.size)
        )
        inode = Inode(mode, uid, gid, seconds * 10**9 + nanoseconds, size, address, links=links)
        offset += INODE.size
        if words:
            body = self._read(offset + erofs.XATTR_HEADER, (words - 1) * 4)
            inode.xattrs = dict(_xattrs(body))
            offset += erofs.XATTR_HEADER + len(body)
        return inode, offset if form == erofs.INLINE else address * BLOCK


def _xattrs(body: bytes) -> Iterator[tuple[bytes, bytes]]:
    position = 0
    while position < len(body):
        name_length, prefix, value_length = erofs.XATTR.unpack_from(body, position)
        value = position + erofs.XATTR.size + name_length
        name = erofs.XATTR_PREFIXES[prefix] + body[value - name_length : value]
        yield name, body[value : value + value_length]
        position = round_up(value + value_length, 4)
