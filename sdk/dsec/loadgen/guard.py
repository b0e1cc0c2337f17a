"""A real load grows in steps, and stops well before this host or a node runs out of anything."""

import asyncio
import os
import re
import resource
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

CEILING = 0.75
"""The share of any resource that may be in use."""
SETTLED = 0.9
"""The share of a step that must be running before the next one."""


class Overload(Exception):
    """The guard has ended a load early."""


class Usage(NamedTuple):
    what: str
    used: int
    limit: int

    def __str__(self) -> str:
        return f"{self.what}: {self.used:,} of {self.limit:,}"

    def check(self) -> None:
        if self.used > CEILING * self.limit:
            raise Overload(f"{self} in use")


def _number(path: str) -> int:
    return int(Path(path).read_text().split()[0])


def host_usage() -> Iterator[Usage]:
    if sys.platform != "linux":
        return
    kib = {name: int(size) for name, size in re.findall(r"(\S+): +(\d+) kB", Path("/proc/meminfo").read_text())}
    yield Usage("memory", (kib["MemTotal"] - kib["MemAvailable"]) * 1024, kib["MemTotal"] * 1024)
    threads = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[2])
    limit = min(_number("/proc/sys/kernel/pid_max"), _number("/proc/sys/kernel/threads-max"))
    yield Usage("process ids", threads, limit)
    yield Usage("open files", _number("/proc/sys/fs/file-nr"), _number("/proc/sys/fs/file-max"))
    yield Usage("own descriptors", len(os.listdir("/proc/self/fd")), resource.getrlimit(resource.RLIMIT_NOFILE)[0])
    for line in Path("/proc/cgroups").read_text().splitlines():
        if line.startswith("memory"):  # dying ones count, and their ids have 16 bits
            yield Usage("memory cgroups", int(line.split()[2]), 2**16)


def next_step(step: int) -> int:
    """100, 500, 1,000, then a thousand more each time."""
    return 100 if step < 100 else 500 if step < 500 else step // 1000 * 1000 + 1000


class Ramp:
    """Limits how many are asked for and not yet stopped. The limit rises once nearly that many run."""

    def __init__(self) -> None:
        self.limit, self._out, self._running = next_step(0), 0, 0
        self._changed = asyncio.Event()

    async def take(self, wanted: int) -> int:
        """How many of them may be asked for now: at least one."""
        while self._out >= self.limit:
            if self._running >= SETTLED * self.limit:
                for usage in host_usage():
                    usage.check()
                self.limit = next_step(self.limit)
            else:
                self._changed.clear()
                await self._changed.wait()
        granted = min(wanted, self.limit - self._out)
        self._out += granted
        return granted

    def started(self) -> None:
        self._running += 1
        self._changed.set()

    def ended(self, *, had_started: bool) -> None:
        self._out -= 1
        self._running -= had_started
        self._changed.set()
