"""Host-wide readings. A shared page is charged to its first reader, so no one cgroup's figure will do."""

import os
import re
import time
from pathlib import Path
from typing import NamedTuple


class Memory(NamedTuple):
    used: int
    """Bytes of everything but the page cache: processes, tmpfs, page tables and all the kernel's objects."""
    cache: int


def meminfo() -> dict[str, int]:
    lines = re.findall(r"(\S+): +(\d+) kB", Path("/proc/meminfo").read_text())
    return {name: int(size) * 1024 for name, size in lines}


def memory() -> Memory:
    info = meminfo()
    # Free pages on each CPU's own list are missing from MemFree, and can be hundreds of MiB.
    listed = sum(map(int, re.findall(r"count: +(\d+)", Path("/proc/zoneinfo").read_text())))
    free = info["MemFree"] + listed * os.sysconf("SC_PAGESIZE")
    cache = info["Active(file)"] + info["Inactive(file)"]
    return Memory(info["MemTotal"] - free - cache + info["SwapTotal"] - info["SwapFree"], cache)


def cpu_seconds() -> float:
    """Time that any CPU has spent working, in the kernel too."""
    user, nice, system, _idle, _iowait, irq, softirq = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")


def settle(limit: float = 10) -> float | None:
    """Wait until the host is idle. Returns the seconds for which it stayed busy, or None if it still is."""
    start = time.perf_counter()
    while (busy_for := time.perf_counter() - start) < limit:
        before = cpu_seconds()
        time.sleep(0.1)
        if cpu_seconds() - before < 0.025:
            return busy_for
    return None


def describe() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cgroups = "v2" if Path("/sys/fs/cgroup/cgroup.controllers").exists() else "v1"
    return (
        f"{len(os.sched_getaffinity(0))} cores ({model[1] if model else os.uname().machine}), "
        f"{meminfo()['MemTotal'] / 2**30:.0f} GiB, Linux {os.uname().release}, cgroup {cgroups}"
    )


def ram() -> int:
    """In use on the whole host, outside the page cache. What is in swap does not count; zram's own memory does."""
    info = meminfo()
    return memory().used - (info["SwapTotal"] - info["SwapFree"])
