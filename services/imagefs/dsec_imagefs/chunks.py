"""A chunk: a run of a layer's bytes, named by their SHA-256 and kept as one zstd frame."""

import hashlib
import threading
from typing import NamedTuple

import zstandard

MAX_SIZE = 128 * 1024
METADATA_SIZE = 32 * 1024
"""Metadata is read a block at a time, so its chunks are smaller."""

_LEVEL = 2


class Corrupt(Exception):
    """Stored bytes are not what their name promises."""


class Chunk(NamedTuple):
    id: bytes
    size: int
    frame: bytes


class _Codecs(threading.local):
    def __init__(self) -> None:
        self.compress = zstandard.ZstdCompressor(level=_LEVEL).compress
        self.decompress = zstandard.ZstdDecompressor().decompress


_codecs = _Codecs()


def pack(data: bytes) -> Chunk:
    return Chunk(hashlib.sha256(data).digest(), len(data), _codecs.compress(data))


def pack_metadata(superblock: bytes, metadata: bytearray) -> list[Chunk]:
    starts = range(0, len(metadata), METADATA_SIZE)
    return [pack(superblock), *(pack(bytes(metadata[start : start + METADATA_SIZE])) for start in starts)]


def unpack(chunk_id: bytes, frame: bytes) -> bytes:
    try:
        if 0 < zstandard.frame_content_size(frame) <= MAX_SIZE:
            data = _codecs.decompress(frame)
            if hashlib.sha256(data).digest() == chunk_id:
                return data
    except zstandard.ZstdError:
        pass
    raise Corrupt(f"chunk {chunk_id.hex()[:12]} is corrupt")
