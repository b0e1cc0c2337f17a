"""How much this node can hold. A request is a limit, not a reservation, so what counts is what is in use."""

import math
import os
import resource
import shutil
import time
from pathlib import Path

from dsec_common.settings import Settings
from dsec_nodeagent.container.cgroups import Group, Tree, write
from dsec_schemas.fields import GIB, MIB
from dsec_schemas.sandboxes import Backend, Limits

MAX_STARTING = 128
"""Beyond this a burst waits in lifecycle's queue, where any node can still take it."""

RECLAIM_AT, REFUSE_AT, PAUSE_AT = 0.7, 0.8, 0.9
"""Shares of the usable memory. At the whole of the budget the kernel kills."""

MAX_STALL = 10
"""The percentage of time for which all sandboxes may be waiting for memory, on a node that has little left."""

MEMORY_EACH, PIDS_EACH, FDS_EACH = 2 * MIB, 4, 16
"""What to allow for a sandbox that has only a shell."""

PIDS_OUTSIDE = 2
"""Those of a sandbox that its cgroup does not hold: its init, and the kernel's thread for its disk."""

COUNTED = {"fs/mount-max": "mounts"} | {
    f"user/max_{kind}_namespaces": "namespaces" for kind in ("user", "mnt", "pid", "net", "ipc", "uts", "cgroup")
}
"""The kernel's limits on what each sandbox takes one of. Half is left for layers, forks, spares and the host."""

YOUNG, YOUNG_MEMORY = 2.0, 16 * MIB
"""For this many seconds a sandbox counts as this much more, or as an average one if that is larger."""

WEIGHTS = {"microvm": 10, "vm": 10}
"""A young VM counts as this many young containers, and is young that many times longer."""

DISK_RESERVE = GIB


def meminfo(name: str) -> int:
    words = Path("/proc/meminfo").read_text().split()
    return int(words[words.index(f"{name}:") + 1]) * 1024


def _limits_above(settings: Settings, controller: str, *names: str) -> dict[Path, int]:
    """Those of the cgroups that ours is in."""
    cgroup = settings.cgroups.get(controller, settings.cgroups["unified"])
    files = [parent / name for parent in cgroup.parents for name in names]
    texts = {path.parent: path.read_text().strip() for path in files if path.exists()}
    return {parent: int(text) for parent, text in texts.items() if text.isdecimal()}


def largest(**held: float) -> Limits:
    """What a host has, cut to what a request can ask for."""
    bounds = {name: [bound.le for bound in Limits.model_fields[name].metadata if hasattr(bound, "le")] for name in held}
    return Limits.model_validate({name: min([amount, *bounds[name]]) for name, amount in held.items()})


class Memory:
    """What a node's sandboxes may hold together."""

    def __init__(self, settings: Settings) -> None:
        host = meminfo("MemTotal")
        limits = _limits_above(settings, "memory", "memory.max", "memory.limit_in_bytes")
        hierarchies = {"unified", "memory"} & settings.cgroups.keys()
        self._above: list[tuple[Group, int]] = [
            (Tree(dict.fromkeys(hierarchies, path), "").top, limit) for path, limit in limits.items() if limit < host
        ]
        total = min([host, *limits.values()])
        self._reserve = min(max(total // 10, 512 * MIB), total // 3)
        self.for_all_nodes = total - self._reserve
        self.budget = min(self.for_all_nodes, settings.node_memory or total)

    def usable(self, held: int) -> int:
        """The budget, or less when others have taken the host's memory, or that of a container that we run in."""
        available = min([meminfo("MemAvailable"), *(limit - group.held_memory() for group, limit in self._above)])
        return max(1, min(self.budget, held + available - self._reserve))


class Capacity:
    def __init__(self, settings: Settings, tree: Tree) -> None:
        self._home, self._top, self._memory = settings.home, tree.top, Memory(settings)
        self._host_tasks = host = min(_number("kernel/pid_max"), _number("kernel/threads-max"))
        self._tasks_above = _limits_above(settings, "pids", "pids.max")
        tasks, memory = min([host, *self._tasks_above.values()]), self._memory.budget
        self.sandboxes = settings.max_sandboxes or min(memory // MEMORY_EACH, tasks // PIDS_EACH, 8000)
        self._pids = min(tasks // 2, host * 9 // 10 - PIDS_OUTSIDE * min(self.sandboxes, host // PIDS_EACH))
        tree.prepare(memory, self._pids)
        all_nodes = Tree(settings.cgroups, "").top  # each of a host's nodes takes the host for its own
        all_nodes.limit_memory(self._memory.for_all_nodes, swap=True)
        write(f"{all_nodes.path('pids')}/pids.max", self._pids)
        self._counted = min((_number(name) // 2, f"the kernel allows too few {what}") for name, what in COUNTED.items())
        self.per_keeper = min(2000, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // FDS_EACH)
        self.cpus = len(os.sched_getaffinity(0))
        disk = shutil.disk_usage(self._home).total
        self.largest = largest(cpu=self.cpus, memory=memory, disk=disk, pids=self._pids)
        self._young: dict[str, tuple[float, int]] = {}
        self.measure()

    def admit(self, sandbox_id: str, backend: Backend) -> None:
        weight = WEIGHTS.get(backend, 1)
        self._young[sandbox_id] = time.monotonic() + YOUNG * weight, weight

    def release(self, sandbox_id: str) -> None:
        self._young.pop(sandbox_id, None)

    def measure(self) -> None:
        self.usage = self._top.usage()
        with_cache, self.usage.memory = self.usage.memory, self._top.held_memory()
        now = time.monotonic()
        self._young = {key: youth for key, youth in self._young.items() if now < youth[0]}
        usable = self._memory.usable(self.usage.memory)
        self._free_memory = int(usable * REFUSE_AT) - self.usage.memory
        # A sandbox that thrashes within its own limit waits for memory too, however much the node has.
        stalled = with_cache > usable * RECLAIM_AT and self._top.pressure("memory", "full") > MAX_STALL
        tasks = [
            (int(Path("/proc/loadavg").read_text().split()[3].partition("/")[2]), self._host_tasks),
            (self.usage.pids, self._pids),
            *((int((path / "pids.current").read_text()), limit) for path, limit in self._tasks_above.items()),
        ]
        free_terminals = _number("kernel/pty/max") - _number("kernel/pty/reserve") - _number("kernel/pty/nr")
        self._free = {
            "sandboxes are waiting for memory": 0 if stalled else math.inf,
            "process ids are short": min(limit * 9 // 10 - used for used, limit in tasks) // PIDS_EACH,
            "descriptors are short": (_number("fs/file-max") * 9 // 10 - _number("fs/file-nr")) // FDS_EACH,
            "terminals are short": 0 if free_terminals < 64 else math.inf,
            "the disk is nearly full": (shutil.disk_usage(self._home).free - DISK_RESERVE) // MIB,
        }

    def room(self, held: int, starting: int, backend: Backend = "container") -> tuple[int, str]:
        """How many more it can take, and the ceiling that is nearest."""
        ceilings = {reason: free - starting for reason, free in self._free.items()}
        each = max(YOUNG_MEMORY, self.usage.memory // max(held, 4))
        allowed_for = max(starting, sum(weight for _, weight in self._young.values()))  # a start may outlast youth
        ceilings["memory is short"] = math.ceil((self._free_memory // each - allowed_for) / WEIGHTS.get(backend, 1))
        ceilings[f"it holds at most {self.sandboxes} sandboxes"] = self.sandboxes - held
        most, reason = self._counted
        ceilings[reason] = most - held
        reason = min(ceilings, key=ceilings.__getitem__)
        return max(0, int(ceilings[reason])), reason


def _number(name: str) -> int:
    return int(Path("/proc/sys", name).read_text().split()[0])
