"""Containers: made from a blank, a disk and a cgroup; entered through the launcher; and taken apart."""

import asyncio
import contextlib
import logging
import math
import os
import shutil
import signal
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from dsec_common.service import background
from dsec_common.settings import Settings
from dsec_nodeagent.container import cgroups, disks, seccomp
from dsec_nodeagent.container.child import exited
from dsec_nodeagent.container.comparer import Comparer
from dsec_nodeagent.container.container import SHELLS, Blank as Blank, Container as Container
from dsec_nodeagent.container.ids import IdRanges
from dsec_nodeagent.container.launcher import Launcher
from dsec_nodeagent.container.slow import slowly
from dsec_schemas.errors import InfrastructureError
from dsec_schemas.sandboxes import Limits, Spec

log = logging.getLogger(__name__)
T = TypeVar("T")

SPARES = 4
"""Blanks, and disks of each size in use, that a keeper has ready."""
MAX_SPARE_DISKS = 64
_HOST_CPUS = os.cpu_count() or 1


class Stock(Generic[T]):
    """Things made ahead of need. `take` makes one itself when none is ready."""

    def __init__(self, make: Callable[[], Awaitable[T]]) -> None:
        self._make = make
        self.ready: deque[T] = deque()
        self._filling = False

    async def take(self) -> T:
        return self.ready.pop() if self.ready else await self._make()

    async def fill(self) -> None:
        if not self._filling:
            self._filling = True
            try:
                while len(self.ready) < SPARES:
                    self.ready.append(await self._make())
            finally:
                self._filling = False


@dataclass(frozen=True)
class Frozen:
    """A copy of a sandbox's writable layer, which forks share as a lower one. It lasts while anything refers to it."""

    path: str
    above: int
    """How many of the image's layers lie below it."""


class Runtime:
    def __init__(self, settings: Settings, keeper_id: int, directory: Path) -> None:
        init = shutil.which("catatonit", path="/usr/bin:/usr/local/bin:/usr/libexec/catatonit")
        if not init:
            raise InfrastructureError("catatonit is not installed; `dsec doctor` says how to get it")
        self._layer_dir = settings.layer_dir
        self._keeper_id = keeper_id
        self.tree = cgroups.Tree(settings.cgroups, settings.node)
        self._ids = IdRanges()
        self.disks = disks.Disks(directory, settings.node_dir)
        self.builder = Launcher(directory, init)  # one of its own, so that no command waits behind a blank
        self.launcher = Launcher(directory, init, seccomp.compile_filters())
        self.comparer = Comparer(directory, init)
        self._blanks = Stock(self._make_blank)
        self.containers: dict[str, Container] = {}
        self._disk_stocks: dict[int, Stock[disks.Disk]] = {}

    async def warm_up(self) -> None:
        self.launcher.open()
        await asyncio.gather(self._blanks.fill(), self._disk_stock(Limits().disk).fill())

    def _disk_stock(self, size: int) -> Stock[disks.Disk]:
        if size not in self._disk_stocks:
            self._disk_stocks[size] = Stock(lambda: asyncio.to_thread(self.disks.make, size))
        return self._disk_stocks[size]

    async def _take_disk(self, size: int) -> disks.Disk:
        """One that lay ready while the host's disk was full may be damaged."""
        stock = self._disk_stock(size)
        while stock.ready and disks.complaints(stock.ready[-1]):
            background(slowly(disks.destroy, stock.ready.pop()))
        return await stock.take()

    async def _make_blank(self) -> Blank:
        first_id, hostname = self._ids.take(), f"dsec-{os.urandom(4).hex()}"
        try:
            pid, (user_namespace,) = await self.builder.call("blank", (first_id, hostname))
        except InfrastructureError:
            self._ids.give_back(first_id)
            raise
        return Blank(pid, os.pidfd_open(pid), user_namespace, first_id, hostname)

    async def create(
        self,
        sandbox_id: str,
        project: str,
        spec: Spec,
        layers: Sequence[str],
        cwd: str,
        frozen: Sequence["Frozen"] = (),
    ) -> Container:
        stock = self._disk_stock(spec.disk)
        cpus = math.ceil(spec.cpu) if math.ceil(spec.cpu) < _HOST_CPUS else None
        async with contextlib.AsyncExitStack() as undo:
            disk = await self._take_disk(spec.disk)
            undo.push_async_callback(self._recycle, disk)
            blank = await self._blanks.take()
            undo.push_async_callback(self._end, blank)
            paths = self.lower(layers, frozen)
            arguments = (blank.pid, blank.first_id, paths, str(disk.path), spec.memory, cpus, [*SHELLS, f"{cwd}/."])
            mounting = asyncio.create_task(self.launcher.call("mount_root", arguments, [blank.user_namespace]))
            try:
                await asyncio.sleep(0)  # so that the launcher mounts while we make the cgroups
                job = f"{project}.{spec.job or ''}"[:200] + f".{self._keeper_id}"
                group = self.tree.sandbox(spec.qos, job, sandbox_id, spec)
                undo.callback(group.remove)
            finally:
                found, _ = await mounting
            undo.pop_all()
        # A moment later, so that the refill does not compete with this sandbox's first command.
        asyncio.get_running_loop().call_later(0.005, self._restock, stock)
        container = self.containers[sandbox_id] = Container(self, blank, disk, group, found)
        container.cpus, container.own_core = cpus, spec.qos == "latency"
        return container

    def lower(self, layers: Sequence[str], frozen: Sequence["Frozen"]) -> list[str]:
        paths = [os.path.join(self._layer_dir, digest) for digest in layers]
        for copy in reversed(frozen):
            paths.insert(copy.above, copy.path)
        return paths

    async def new_frozen(self, size: int, above: int) -> "Frozen":
        return self._freeze(await self._take_disk(size), above)

    def _freeze(self, disk: disks.Disk, above: int) -> "Frozen":
        frozen, loop = Frozen(f"{disk.path}/upper", above), asyncio.get_running_loop()
        weakref.finalize(frozen, loop.call_soon_threadsafe, lambda: background(self._recycle(disk)))
        return frozen

    async def restack(self, container: Container, layers: Sequence[str], below: Sequence["Frozen"]) -> "Frozen":
        """Turn its writable layer into a frozen one, with no copy, and give it an empty disk on top."""
        blank, old = container.blank, container.disk
        disk = await self._take_disk(old.size)
        paths = [*self.lower(layers, below), f"{old.path}/upper"]
        try:
            await self.launcher.call(
                "restack", (blank.pid, blank.first_id, paths, str(disk.path)), [blank.user_namespace]
            )
        except InfrastructureError:
            await slowly(disks.destroy, disk)
            raise
        container.disk = disk
        return self._freeze(old, len(layers))

    def _restock(self, stock: Stock[disks.Disk]) -> None:
        background(self._blanks.fill())
        if not stock.ready:
            background(stock.fill())

    async def destroy(self, container: Container) -> None:
        """Returns once no process or cgroup of it is left."""
        self.containers.pop(container.group.name.rpartition("/")[2], None)
        container.group.kill()
        await self._end(container.blank)
        while not container.group.remove():  # a file call lives outside the pid namespace, and may still be dying
            container.group.kill()
            await asyncio.sleep(0.002)
        background(self._recycle(container.disk))

    async def _end(self, blank: Blank) -> None:
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(blank.pidfd, signal.SIGKILL)
        await exited(blank.pidfd)  # init ends last: the kernel first kills and awaits its whole namespace
        os.waitid(os.P_PIDFD, blank.pidfd, os.WEXITED)
        os.close(blank.pidfd)
        os.close(blank.user_namespace)
        self._ids.give_back(blank.first_id)

    async def _recycle(self, disk: disks.Disk) -> None:
        if sum(len(stock.ready) for stock in self._disk_stocks.values()) >= MAX_SPARE_DISKS:
            await slowly(disks.destroy, disk)
        elif await asyncio.to_thread(disks.wipe, disk):
            self._disk_stock(disk.size).ready.append(disk)

    async def tidy(self) -> None:
        """Let go of what a past burst left."""
        self.tree.prune(self._keeper_id)
        for size, stock in list(self._disk_stocks.items()):
            while len(stock.ready) > (SPARES if size == Limits().disk else 0):
                await slowly(disks.destroy, stock.ready.popleft())
