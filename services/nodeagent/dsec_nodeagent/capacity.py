"""How much this node can hold. A request is a limit, not a reservation, so what counts is what is in use."""

import os
import resource
import shutil
from pathlib import Path

from dsec_common.settings import Settings
from dsec_schemas.fields import GIB, MIB
from dsec_schemas.sandboxes import Limits

MAX_STARTING = 128
"""Beyond this a burst waits in lifecycle's queue, where any node can still take it."""

MEMORY_EACH, PIDS_EACH, FDS_EACH = 2 * MIB, 4, 16
"""What to allow for a sandbox that has only a shell."""

DISK_RESERVE = GIB


def _memory(name: str) -> int:
    words = Path("/proc/meminfo").read_text().split()
    return int(words[words.index(f"{name}:") + 1]) * 1024


def _ceiling(cgroup: Path) -> int:
    """The host's memory, or the lowest limit on a cgroup above ours."""
    files = [parent / name for parent in cgroup.parents for name in ("memory.max", "memory.limit_in_bytes")]
    limits = [text for path in files if path.exists() and (text := path.read_text().strip()).isdecimal()]
    return min([_memory("MemTotal"), *map(int, limits)])


class Capacity:
    def __init__(self, settings: Settings) -> None:
        self._home = settings.home
        total = _ceiling(settings.cgroups.get("memory", settings.cgroups["unified"]))
        self._reserve = min(max(total // 10, 512 * MIB), total // 3)
        self.memory = total - self._reserve
        """For all sandboxes together, as is `pids`."""
        self._tasks = min(int(Path("/proc/sys/kernel", name).read_text()) for name in ("pid_max", "threads-max"))
        self.pids = self._tasks // 2
        self.sandboxes = settings.max_sandboxes or min(self.memory // MEMORY_EACH, self._tasks // PIDS_EACH, 8000)
        self.per_keeper = min(2000, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // FDS_EACH)
        self.cpus = len(os.sched_getaffinity(0))
        self.largest = Limits.model_construct(
            cpu=self.cpus, memory=self.memory, disk=shutil.disk_usage(self._home).total, pids=self.pids
        )
        self.measure()

    def measure(self) -> None:
        tasks = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[2])
        self._free = {
            "memory is short": (_memory("MemAvailable") - self._reserve) // MEMORY_EACH,
            "process ids are short": (self._tasks * 9 // 10 - tasks) // PIDS_EACH,
            "the disk is nearly full": (shutil.disk_usage(self._home).free - DISK_RESERVE) // MIB,
        }

    def room(self, held: int, starting: int) -> tuple[int, str]:
        """How many more it can take, and the ceiling that is nearest."""
        ceilings = {reason: free - starting for reason, free in self._free.items()}
        ceilings[f"it holds at most {self.sandboxes} sandboxes"] = self.sandboxes - held
        reason = min(ceilings, key=ceilings.__getitem__)
        return max(0, ceilings[reason]), reason
