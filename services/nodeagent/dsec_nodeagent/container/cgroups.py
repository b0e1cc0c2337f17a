"""The cgroup tree: node / class / job / sandbox / command, on v1 and on v2.

The unified hierarchy always holds the whole tree, because only it can kill a command with all that it
started. Where the host has a controller on v1, the tree stands there too, down to the sandbox.
"""

import asyncio
import contextlib
import errno
import os
from collections.abc import Mapping
from pathlib import Path

from dsec_schemas.errors import InfrastructureError
from dsec_schemas.sandboxes import Limits
from dsec_schemas.usage import Usage

CONTROLLERS = ("memory", "cpu", "pids")
CPU_PERIOD = 100_000
WEIGHTS = {"latency": 10_000, "normal": 100, "batch": None}
"""`batch` is idle work: it runs when nothing else wants the CPU, and gives way at once."""


def read(path: str) -> str:
    fd = os.open(path, os.O_RDONLY)
    try:
        return b"".join(iter(lambda: os.read(fd, 1 << 16), b"")).decode()
    finally:
        os.close(fd)


def write(path: str, value: object) -> None:
    fd = os.open(path, os.O_WRONLY)
    try:
        os.write(fd, str(value).encode())
    finally:
        os.close(fd)


def _count(path: str, name: str) -> int:
    words = read(path).split()
    return int(words[words.index(name) + 1])


def remove(path: str) -> bool:
    """False if it still holds a process or a child."""
    try:
        os.rmdir(path)
    except OSError as error:
        if error.errno not in (errno.EBUSY, errno.ENOENT):
            raise
        return error.errno == errno.ENOENT
    return True


class Tree:
    """One node's part of the cluster's cgroups."""

    def __init__(self, roots: Mapping[str, Path], node: str) -> None:
        self.unified = f"{roots['unified']}/{node}"
        self.v1 = {name: f"{roots[name]}/{node}" for name in CONTROLLERS if name in roots}
        self.all = sorted({self.unified, *self.v1.values()})
        self._delegated = " ".join(f"+{name}" for name in CONTROLLERS if name not in self.v1)
        self.top = Group(self, "")

    def shortages(self) -> int:
        """A count that rises whenever the node as a whole, or the host's nodes together, run out of memory."""
        count = self.top.shortages()
        if "memory" not in self.v1:
            with contextlib.suppress(FileNotFoundError):  # in a guest that is the root, which has no limit
                count += Group(self, "..").shortages()
        return count

    def prepare(self, memory: int, pids: int) -> None:
        """Make the top of the tree. Its limits keep all the sandboxes together from starving the host."""
        self.branch("")
        self.top.limit_memory(memory, swap=True)
        write(f"{self.v1.get('pids', self.unified)}/pids.max", pids)
        for name, weight in WEIGHTS.items():
            self.branch(name)
            if weight is None:
                write(f"{Group(self, name).path('cpu')}/cpu.idle", 1)
            elif "cpu" in self.v1:
                write(f"{self.v1['cpu']}/{name}/cpu.shares", weight * 1024 // 100)
            else:
                write(f"{self.unified}/{name}/cpu.weight", weight)
        # The kernel rewrites its own code when the first CPU quota is set or the last is removed: keep one.
        self.branch("quota")
        Group(self, "quota").limit_cpu(1)

    def branch(self, name: str) -> None:
        for root in self.all:
            with contextlib.suppress(FileExistsError):
                os.mkdir(f"{root}/{name}")
        if self._delegated:
            write(f"{self.unified}/{name}/cgroup.subtree_control", self._delegated)

    def sandbox(self, qos: str, job: str, sandbox_id: str, limits: Limits) -> "Group":
        group = Group(self, f"{qos}/{job}/{sandbox_id}")
        try:
            for root in self.all:
                try:
                    os.mkdir(f"{root}/{group.name}")
                except FileNotFoundError:
                    self.branch(f"{qos}/{job}")
                    os.mkdir(f"{root}/{group.name}")
            group.limit_memory(limits.memory)
            group.shortages()
            group.limit_cpu(limits.cpu)
            write(f"{group.path('pids')}/pids.max", limits.pids)
        except OSError:
            group.remove()
            raise
        return group

    def _jobs(self, keeper_id: int) -> list[Path]:
        return [job for root in self.all for job in Path(root).glob(f"*/*.{keeper_id}")]

    def prune(self, keeper_id: int) -> None:
        """Remove a keeper's empty job groups."""
        for job in self._jobs(keeper_id):
            remove(str(job))

    def sandboxes(self, keeper_id: int) -> list["Group"]:
        paths = [path for job in self._jobs(keeper_id) for path in job.iterdir() if path.is_dir()]
        return [Group(self, name) for name in {"/".join(path.parts[-3:]) for path in paths}]


class Group:
    """A sandbox's cgroup, in every hierarchy."""

    def __init__(self, tree: Tree, name: str) -> None:
        self._tree = tree
        self.name = name
        self.unified = f"{tree.unified}/{name}"
        self.v1_tasks = sorted({f"{root}/{name}/tasks" for root in tree.v1.values()})
        self._alarm: int | None = None
        self._alarms = 0

    def path(self, controller: str) -> str:
        return f"{self._tree.v1.get(controller, self._tree.unified)}/{self.name}"

    def limit_memory(self, size: int, *, swap: bool = False) -> None:
        """By default swap does not add to the limit, so the same program runs out of memory on every host."""
        v1, path = "memory" in self._tree.v1, self.path("memory")
        write(f"{path}/memory.limit_in_bytes" if v1 else f"{path}/memory.max", size)
        if swap:
            return
        with contextlib.suppress(FileNotFoundError):  # a kernel without swap accounting
            write(*((f"{path}/memory.memsw.limit_in_bytes", size) if v1 else (f"{path}/memory.swap.max", 0)))

    def limit_cpu(self, cpus: float) -> None:
        quota = int(cpus * CPU_PERIOD)
        if "cpu" not in self._tree.v1:
            return write(f"{self.unified}/cpu.max", f"{quota} {CPU_PERIOD}")
        try:
            write(f"{self.path('cpu')}/cpu.cfs_quota_us", quota)
        except OSError as error:
            if error.errno != errno.EINVAL:  # v1 refuses a quota above an ancestor's, which then applies
                raise
        return None

    def oom_kills(self) -> int:
        name = "memory.oom_control" if "memory" in self._tree.v1 else "memory.events"
        return _count(f"{self.path('memory')}/{name}", "oom_kill")

    def refused_forks(self) -> int:
        return _count(f"{self.path('pids')}/pids.events", "max")

    def shortages(self) -> int:
        """How often it has run out of memory at its own limit. v1 counts from the first call, and ancestors' too."""
        path = self.path("memory")
        if "memory" not in self._tree.v1:
            return _count(f"{path}/memory.events.local", "oom")
        if self._alarm is None:
            self._alarm = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
            with open(f"{path}/memory.oom_control", "rb", buffering=0) as control:
                write(f"{path}/cgroup.event_control", f"{self._alarm} {control.fileno()}")
        with contextlib.suppress(BlockingIOError):
            self._alarms += os.eventfd_read(self._alarm)
        return self._alarms

    def reached_memory_limit(self) -> bool:
        """If not, a kill for lack of memory was for the host's sake."""
        return self.shortages() > 0

    async def freeze(self) -> None:
        """Returns once every process has stopped."""
        write(f"{self.unified}/cgroup.freeze", 1)
        for attempt in range(300):
            if _count(f"{self.unified}/cgroup.events", "frozen"):
                return
            await asyncio.sleep(min(0.001 * attempt**2, 0.2))
        raise InfrastructureError("the sandbox did not stand still within a minute: a process is stuck in the kernel")

    def processes(self) -> set[int]:
        groups = [entry.path for entry in os.scandir(self.unified) if entry.is_dir()]
        return {int(pid) for group in groups for pid in read(f"{group}/cgroup.procs").split()}

    def thaw(self) -> None:
        write(f"{self.unified}/cgroup.freeze", 0)

    def memory(self) -> int:
        return int(read(f"{self.path('memory')}/memory.{'usage_in_bytes' if 'memory' in self._tree.v1 else 'current'}"))

    def held_memory(self) -> int:
        """What the kernel cannot simply drop."""
        prefix, path = "total_" * ("memory" in self._tree.v1), f"{self.path('memory')}/memory.stat"
        words = read(path).split()
        return self.memory() - sum(
            int(words[words.index(f"{prefix}{name}_file") + 1]) for name in ("active", "inactive")
        )

    def cpu_seconds(self) -> float:
        return _count(f"{self.unified}/cpu.stat", "usage_usec") / 1e6

    def pressure(self, resource: str, kind: str = "some") -> float:
        try:
            words = read(f"{self.unified}/{resource}.pressure").split()
        except OSError:  # a kernel without PSI
            return 0
        return float(words[words.index(kind) + 1].removeprefix("avg10="))

    def usage(self) -> Usage:
        return Usage(
            sandboxes=1,
            cpu_seconds=self.cpu_seconds(),
            memory=self.memory(),
            pids=int(read(f"{self.path('pids')}/pids.current")),
            **{f"{resource}_pressure": self.pressure(resource) for resource in ("cpu", "memory", "io")},
        )

    def reclaim(self) -> int:
        """Push its memory out to files and swap. Blocks; returns the bytes freed."""
        before, path = self.memory(), self.path("memory")
        with contextlib.suppress(BlockingIOError, FileNotFoundError):  # not all of it could go; no swap accounting
            if "memory" in self._tree.v1:
                write(f"{path}/memory.force_empty", 1)
            else:
                write(f"{path}/memory.swap.max", "max")
                try:
                    write(f"{path}/memory.reclaim", before)
                finally:
                    write(f"{path}/memory.swap.max", 0)
        return max(0, before - self.memory())

    def kill(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            write(f"{self.unified}/cgroup.kill", 1)

    def remove(self) -> bool:
        """False while a process is left."""
        if self._alarm is not None:
            os.close(self._alarm)
            self._alarm = None
        if not remove(self.unified):
            for entry in os.scandir(self.unified):
                if entry.is_dir():
                    remove(entry.path)
        return all([remove(f"{root}/{self.name}") for root in self._tree.all])  # noqa: C419 - try every one
