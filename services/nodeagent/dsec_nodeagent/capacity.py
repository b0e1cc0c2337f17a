"""How much this node can hold. A request is a limit, not a reservation, so what counts is what is in use."""

import math
import os
import resource
import shutil
import time
from pathlib import Path

from dsec_common.settings import Settings
from dsec_nodeagent.container.cgroups import Tree
from dsec_schemas.fields import GIB, MIB
from dsec_schemas.sandboxes import Backend, Limits

MAX_STARTING = 128
"""Beyond this a burst waits in lifecycle's queue, where any node can still take it."""

RECLAIM_AT, REFUSE_AT, PAUSE_AT = 0.7, 0.8, 0.9
"""Shares of the memory budget. At the whole of it the kernel kills."""

MAX_STALL = 10
"""The percentage of time for which all sandboxes may be waiting for memory."""

MEMORY_EACH, PIDS_EACH, FDS_EACH = 2 * MIB, 4, 16
"""What to allow for a sandbox that has only a shell."""

YOUNG, YOUNG_MEMORY = 2.0, 16 * MIB
"""For this many seconds a sandbox counts as this much more, or as an average one if that is larger."""

WEIGHTS = {"microvm": 10, "vm": 10}
"""A young VM counts as this many young containers, and is young that many times longer."""

DISK_RESERVE = GIB


def meminfo(name: str) -> int:
    words = Path("/proc/meminfo").read_text().split()
    return int(words[words.index(f"{name}:") + 1]) * 1024


def _limits_above(settings: Settings, controller: str, *names: str) -> list[int]:
    """Those of the cgroups that ours is in."""
    cgroup = settings.cgroups.get(controller, settings.cgroups["unified"])
    files = [parent / name for parent in cgroup.parents for name in names]
    return [int(text) for path in files if path.exists() and (text := path.read_text().strip()).isdecimal()]


def _ceiling(settings: Settings) -> int:
    return min([meminfo("MemTotal"), *_limits_above(settings, "memory", "memory.max", "memory.limit_in_bytes")])


def largest(**held: float) -> Limits:
    """What a host has, cut to what a request can ask for."""
    bounds = {name: [bound.le for bound in Limits.model_fields[name].metadata if hasattr(bound, "le")] for name in held}
    return Limits.model_validate({name: min([amount, *bounds[name]]) for name, amount in held.items()})


def _reserve(total: int) -> int:
    return min(max(total // 10, 512 * MIB), total // 3)


def memory_budget(settings: Settings) -> int:
    """For all the node's sandboxes together."""
    total = _ceiling(settings)
    return min(total - _reserve(total), settings.node_memory or total)


class Capacity:
    def __init__(self, settings: Settings, tree: Tree) -> None:
        self._home, self._top = settings.home, tree.top
        self._reserve = _reserve(_ceiling(settings))
        self._host_tasks = min(_number("pid_max"), _number("threads-max"))
        tasks = min([self._host_tasks, *_limits_above(settings, "pids", "pids.max")])
        memory, self._pids = memory_budget(settings), tasks // 2
        tree.prepare(memory, self._pids)
        self.sandboxes = settings.max_sandboxes or min(memory // MEMORY_EACH, tasks // PIDS_EACH, 8000)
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
        self.usage.memory = self._top.held_memory()
        now = time.monotonic()
        self._young = {key: youth for key, youth in self._young.items() if now < youth[0]}
        in_budget = int(self.largest.memory * REFUSE_AT) - self.usage.memory
        self._free_memory = min(in_budget, meminfo("MemAvailable") - self._reserve)
        tasks = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[2])
        free_pids = min(self._host_tasks * 9 // 10 - tasks, self._pids * 9 // 10 - self.usage.pids)
        free_terminals = _number("pty/max") - _number("pty/reserve") - _number("pty/nr")
        self._free = {
            "sandboxes are waiting for memory": 0 if self._top.pressure("memory", "full") > MAX_STALL else math.inf,
            "process ids are short": free_pids // PIDS_EACH,
            "terminals are short": 0 if free_terminals < 64 else math.inf,
            "the disk is nearly full": (shutil.disk_usage(self._home).free - DISK_RESERVE) // MIB,
        }

    def room(self, held: int, starting: int, backend: Backend = "container") -> tuple[int, str]:
        """How many more it can take, and the ceiling that is nearest."""
        ceilings = {reason: free - starting for reason, free in self._free.items()}
        each = max(YOUNG_MEMORY, self.usage.memory // max(held, 4))
        allowed_for = sum(weight for _, weight in self._young.values())
        ceilings["memory is short"] = math.ceil((self._free_memory // each - allowed_for) / WEIGHTS.get(backend, 1))
        ceilings[f"it holds at most {self.sandboxes} sandboxes"] = self.sandboxes - held
        reason = min(ceilings, key=ceilings.__getitem__)
        return max(0, int(ceilings[reason])), reason


def _number(name: str) -> int:
    return int(Path("/proc/sys/kernel", name).read_text())
