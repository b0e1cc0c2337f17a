"""Load grows in steps, and stops well before the host runs out of anything."""

import os
import resource
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import host

CEILING = 0.75
"""The share of any resource that a benchmark may see in use."""
MIN_DISK = 2 * 2**30


class Overload(Exception):
    """The guard has ended a measure early."""


class Usage(NamedTuple):
    what: str
    used: int
    limit: int


def ramp(target: int) -> list[int]:
    """100, 500, 1,000, then a thousand more each time, ending at `target`."""
    return [step for step in (100, 500, *range(1000, target, 1000)) if step < target] + [target]


def _number(path: str, field: int = 0) -> int:
    return int(Path(path).read_text().split()[field])


def usage() -> Iterator[Usage]:
    memory = host.meminfo()
    yield Usage("memory", memory["MemTotal"] - memory["MemAvailable"], memory["MemTotal"])
    threads = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[2])
    limit = min(_number("/proc/sys/kernel/pid_max"), _number("/proc/sys/kernel/threads-max"))
    yield Usage("process ids", threads, limit)
    yield Usage("open files", _number("/proc/sys/fs/file-nr"), _number("/proc/sys/fs/file-max"))
    yield Usage("own descriptors", len(os.listdir("/proc/self/fd")), resource.getrlimit(resource.RLIMIT_NOFILE)[0])
    for line in Path("/proc/cgroups").read_text().splitlines():
        if line.startswith("memory"):  # dying ones count, and their ids have 16 bits
            yield Usage("memory cgroups", int(line.split()[2]), 2**16)


class Guard:
    def __init__(self, disk: Path) -> None:
        self.disk = disk
        self._next = 0.0

    def check(self) -> None:
        """Raise `Overload` near any limit. Cheap enough to call before every operation."""
        if time.monotonic() < self._next:
            return
        for what, used, limit in usage():
            if used > CEILING * limit:
                raise Overload(f"{what}: {used:,} of {limit:,} in use")
        if (free := shutil.disk_usage(self.disk).free) < MIN_DISK:
            raise Overload(f"disk: {free:,} bytes left in {self.disk}")
        self._next = time.monotonic() + 0.1
