"""The confined process that turns an untrusted tar into a layer. Nothing is ever unpacked to disk.

Its argument is a `Job` as JSON, its input the tar, and its output a series of records: the data chunks in
order, the superblock and the metadata chunks, and last a `Report` as JSON.
"""

import struct
from typing import NamedTuple

RECORD = struct.Struct("<B32sII")
"""Kind, the chunk's id and size, and the length of what follows."""
DATA, METADATA, REPORT = range(3)


class Job(NamedTuple):
    max_size: int
    at: str = "/"
    owner: tuple[int, int] | None = None
    whiteouts: bool = True
    source: str | None = None


class Report(NamedTuple):
    refusal: str | None = None
    """What is wrong with the tar."""
    opaque: bool = False
    notes: tuple[str, ...] = ()


class Refused(Exception):
    """The tar is malformed, or passes a limit."""
