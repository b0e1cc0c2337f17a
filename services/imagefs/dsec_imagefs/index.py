"""A layer's index: its chunks in order, where the store keeps each, and the metadata chunks themselves.

It is all that a node needs to mount the layer. docs/formats.md has the layout. The table is in columns,
so that opening an index parses nothing.
"""

import bisect
import hashlib
import itertools
import struct
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from dsec_imagefs import chunks
from dsec_imagefs.erofs import round_up
from dsec_schemas import stored

_MAGIC = b"dseclayr"
_VERSION = 1
_HEADER = struct.Struct("<8sIII4x")
_ID = 32
_PADDING = 2 * 1024 * 1024
"""A pmem device's size is a multiple of this."""

HERE = ""
"""The blob of a chunk that lies in the index itself."""


class Location(NamedTuple):
    blob: str
    offset: int
    length: int
    crc: int


class Row(NamedTuple):
    id: bytes
    size: int
    location: Location


class Index:
    def __init__(self, data: bytes) -> None:
        """The caller has checked its SHA-256, so the columns' values are not checked one by one."""
        if not data.startswith(_MAGIC) or len(data) < _HEADER.size:
            raise chunks.Corrupt("not a layer's index")
        _, version, count, names = _HEADER.unpack_from(data)
        if version != _VERSION:
            raise stored.other_format("a layer's index", version, _VERSION)
        self.data = data
        self.count: int = count
        widths = [_HEADER.size, _ID * count, 8 * count, *[4 * count] * 4, names]
        bounds = [*itertools.accumulate(widths), len(data)]
        if not count or bounds[-2] > len(data):
            raise chunks.Corrupt("a layer's index is cut short")
        ids, ends, *columns, blobs, self._frames = (memoryview(data)[a:b] for a, b in itertools.pairwise(bounds))
        self._ids = ids
        self._ends = ends.cast("Q")
        self._blob, self._offset, self._length, self._crc = (column.cast("I") for column in columns)
        self.blobs = bytes(blobs).decode(errors="replace").split("\n")
        self.size = round_up(self._ends[-1], _PADDING)
        """Of the layer as a file. Past the last chunk it holds zeros."""

    @classmethod
    def of(cls, data: Sequence[Row], metadata: Sequence[chunks.Chunk]) -> "Index":
        """The first of `metadata` is the superblock, which goes before the data."""
        offsets = itertools.accumulate((len(chunk.frame) for chunk in metadata), initial=0)
        superblock, *rest = (
            Row(chunk.id, chunk.size, Location(HERE, offset, len(chunk.frame), 0))
            for chunk, offset in zip(metadata, offsets, strict=False)
        )
        ids, sizes, locations = zip(superblock, *data, *rest, strict=True)
        blobs, *columns = zip(*locations, strict=True)
        numbers = {blob: number for number, blob in enumerate(dict.fromkeys(blobs))}
        names = "\n".join(numbers).encode()
        parts = [_HEADER.pack(_MAGIC, _VERSION, len(ids), len(names)), *ids]
        parts += [array("Q", itertools.accumulate(sizes)), array("I", [numbers[blob] for blob in blobs])]
        parts += [*(array("I", column) for column in columns), names, *(chunk.frame for chunk in metadata)]
        return cls(b"".join(parts))

    @property
    def digest(self) -> str:
        """Names the layer's content, wherever its chunks lie."""
        return hashlib.sha256(self._ids).hexdigest()

    def id(self, number: int) -> bytes:
        return bytes(self._ids[number * _ID : (number + 1) * _ID])

    def start(self, number: int) -> int:
        return self._ends[number - 1] if number else 0

    def location(self, number: int) -> Location:
        blob = self.blobs[self._blob[number]]
        return Location(blob, self._offset[number], self._length[number], self._crc[number])

    def is_metadata(self, number: int) -> bool:
        return self._blob[number] == 0

    def covering(self, offset: int, size: int) -> range:
        """The numbers of the chunks that hold these bytes."""
        last = bisect.bisect_left(self._ends, offset + size)
        return range(bisect.bisect_right(self._ends, offset), min(last + 1, self.count))

    def metadata_chunk(self, number: int) -> bytes:
        offset = self._offset[number]
        return chunks.unpack(self.id(number), bytes(self._frames[offset : offset + self._length[number]]))

    def cut(self, parts: Sequence[bytes], offset: int, size: int) -> bytes:
        """These bytes of the layer, out of the chunks `covering` them."""
        skip = offset - self.start(bisect.bisect_right(self._ends, offset))
        views, left = [], size
        for part in parts:
            views.append(memoryview(part)[skip : skip + left])
            skip, left = 0, left - len(views[-1])
        return b"".join([*views, bytes(left)])
