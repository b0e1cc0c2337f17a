"""This process's mount table."""

import os
import re
from pathlib import Path
from typing import NamedTuple


class Mount(NamedTuple):
    root: Path
    """The directory of the file system that is mounted."""
    point: Path
    kind: str
    options: list[str]


def _path(field: bytes) -> Path:
    return Path(os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), field)))


def table() -> list[Mount]:
    mounts = []
    for line in Path("/proc/self/mountinfo").read_bytes().split(b"\n")[:-1]:
        fields = line.split(b" ")
        kind, _source, options = fields[fields.index(b"-", 6) + 1 :][:3]
        mounts.append(Mount(_path(fields[3]), _path(fields[4]), os.fsdecode(kind), os.fsdecode(options).split(",")))
    return mounts
