"""One container: starting processes in it, and making it stand still."""

import asyncio
import contextlib
import itertools
import math
import os
import socket
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dsec_common import linux
from dsec_common.service import background
from dsec_nodeagent.container import cgroups, disks
from dsec_nodeagent.container.child import Child
from dsec_nodeagent.container.clock import Clock
from dsec_nodeagent.container.slow import slowly
from dsec_schemas.errors import Error, InvalidRequest
from dsec_schemas.usage import Usage

if TYPE_CHECKING:
    from dsec_nodeagent.container.runtime import Frozen, Runtime

SHELLS = ("/bin/bash", "/usr/bin/bash", "/bin/sh", "/usr/bin/sh")
WORTH_RECLAIMING = 4 << 20
BURST = 1.0
"""Commands that follow each other within this many seconds are a burst, and another is likely."""
MAX_WAITING = 8
_PR_SCHED_CORE, _CREATE, _THREAD_GROUP = 62, 1, 1


@dataclass(slots=True)
class Blank:
    """Namespaces and an init, with no root file system yet."""

    pid: int
    pidfd: int
    user_namespace: int
    first_id: int
    hostname: str


class Container:
    _all_waiting = 0

    def __init__(
        self, runtime: "Runtime", blank: Blank, disk: disks.Disk, group: cgroups.Group, found: list[str]
    ) -> None:
        self._runtime, self._launcher = runtime, runtime.launcher
        self.blank, self.disk, self.group = blank, disk, group
        self.found = found
        """Which of the shells and the working directory the image has."""
        self.shell = next((path for path in SHELLS if path in found), None)
        self.tree = runtime.tree
        self.cpus: int | None = None
        """How many it is shown, if not all of the host's."""
        self.own_core = False
        self.network_env: dict[str, str] = {}
        self.network: int | None = None
        """Another container's network namespace, which its processes join instead of its own."""
        self.clock = Clock()
        self._holds = self._commands = 0
        self._last_end, self._closing = -math.inf, False
        self._waiting: tuple[asyncio.Task[Child], asyncio.TimerHandle] | None = None
        self._dismissal: asyncio.Task[None] | None = None
        self._numbers = itertools.count()
        self._occupied: list[str] = []

    async def destroy(self) -> None:
        self._closing = True
        await self._expect_nothing()
        await self._runtime.destroy(self)
        if self.network is not None:
            os.close(self.network)

    def usage(self) -> Usage:
        usage = self.group.usage()
        usage.disk = (self.disk.empty.f_bfree - os.statvfs(self.disk.path).f_bfree) * disks.BLOCK
        return usage

    async def _hold(self) -> None:
        self._holds += 1
        self.clock.stop()
        try:
            await self._expect_nothing()
            await self.group.freeze()
        except BaseException:
            self.resume()
            raise

    async def pause(self) -> int:
        await self._hold()
        return await slowly(self.group.reclaim) if self.group.memory() >= WORTH_RECLAIMING else 0

    def resume(self) -> None:
        self._holds -= 1
        if not self._holds:
            self.group.thaw()
            self.clock.start()

    @contextlib.asynccontextmanager
    async def standing_still(self) -> AsyncIterator[None]:
        await self._hold()
        try:
            yield
        finally:
            self.resume()

    async def copy_changes(self, above: int) -> "Frozen":
        """Call while it stands still."""
        frozen = await self._runtime.new_frozen(self.disk.size, above)
        await slowly(disks.copy, f"{self.disk.path}/upper", frozen.path)
        return frozen

    async def protect(self, paths: list[str]) -> None:
        """Before any of its own code runs."""
        missing, _ = await self._launcher.call("protect", (self.blank.pid, paths))
        if missing:
            raise InvalidRequest(f"protect: the sandbox has no {missing[0]}")

    def new_cgroup(self) -> str:
        """For one command. Also removes those of earlier commands whose background jobs have ended."""
        self._occupied = [path for path in self._occupied if not cgroups.remove(path)]
        path = f"{self.group.unified}/{next(self._numbers)}"
        os.mkdir(path)
        return path

    def leave_cgroup(self, path: str) -> None:
        if not cgroups.remove(path):
            self._occupied.append(path)

    async def _fork(self, visible: bool) -> Child:
        with contextlib.ExitStack() as undo:
            ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            undo.enter_context(ours)
            with theirs:
                cgroup = self.new_cgroup()
                undo.callback(self.leave_cgroup, cgroup)
                fds = [self.blank.pidfd, self.blank.user_namespace, theirs.fileno()]
                fds += [] if self.network is None else [self.network]
                pid, _ = await self._launcher.call("start", (cgroup, self.group.v1_tasks, visible), fds)
            undo.pop_all()
        return Child(pid, ours, cgroup, self.leave_cgroup)

    async def start(self, request: dict[str, Any], streams: Sequence[int]) -> Child:
        """Start a process that carries out `request` (see `launcher.calls`), with `streams` as its descriptors."""
        if request["kind"] != "command":
            (child := await self._fork(visible=False)).instruct(request, streams)
            return child
        in_burst = time.monotonic() - self._last_end < BURST
        self._commands += 1
        try:
            if self._dismissal:
                await self._dismissal
            waiting = self._take_waiting()
            if not waiting or (child := await waiting).ended.done():
                child = await self._fork(visible=True)
        except BaseException:
            self._commands -= 1
            raise
        child.ended.add_done_callback(lambda _: self._command_ended(in_burst))
        if self.own_core and not child.ended.done():
            with contextlib.suppress(OSError):  # a kernel without core scheduling, or a host without SMT
                linux.check(linux.libc.prctl(_PR_SCHED_CORE, _CREATE, child.pid, _THREAD_GROUP, 0), "core scheduling")
        child.instruct(request, streams)
        return child

    def _command_ended(self, in_burst: bool) -> None:
        self._commands -= 1
        self._last_end = time.monotonic()
        if in_burst:
            self.expect_command()

    def expect_command(self) -> None:
        """Fork and confine the next command's process ahead, which is half of what a command costs.

        Only while nothing else is inside, and the next command takes it, so sandboxed code never meets it.
        """
        inside = self._commands or self._occupied or self._waiting
        if not (inside or self._holds or self._closing or self._launcher.busy or Container._all_waiting >= MAX_WAITING):
            Container._all_waiting += 1
            expiry = asyncio.get_running_loop().call_later(BURST, self._expire)
            self._waiting = background(self._fork(visible=True)), expiry

    def _take_waiting(self) -> asyncio.Task[Child] | None:
        if not self._waiting:
            return None
        (waiting, expiry), self._waiting = self._waiting, None
        expiry.cancel()
        Container._all_waiting -= 1
        return waiting

    def _expire(self) -> None:
        if waiting := self._take_waiting():
            self._commands += 1  # it is inside until it has ended
            self._dismissal = background(self._dismiss(waiting))

    async def _dismiss(self, waiting: asyncio.Task[Child]) -> None:
        try:
            with contextlib.suppress(Error, OSError):
                (child := await waiting).kill()
                await child.ended
        finally:
            self._commands -= 1

    async def _expect_nothing(self) -> None:
        self._expire()
        if self._dismissal:
            await self._dismissal

    def open_terminal(self) -> int:
        """Init's root is the one under the sandbox's, where nothing inside can swap this path."""
        return os.open(f"/proc/{self.blank.pid}/root/dev/pts/ptmx", os.O_RDWR | os.O_NOCTTY)
