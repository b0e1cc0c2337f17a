"""A process that the launcher started for this keeper."""

import asyncio
import contextlib
import marshal
import os
import signal
from collections.abc import Callable
from typing import NamedTuple

from dsec_nodeagent.container import cgroups
from dsec_nodeagent.launcher.enter import FAILED, REPORT


class Report(NamedTuple):
    """Why the process never did as it was asked."""

    stage: str
    errno: int
    message: str


class Ending(NamedTuple):
    code: int
    """As a shell would give it: 128 and the number, for a signal."""
    signaled: bool
    report: Report | None


async def exited(pidfd: int) -> None:
    loop = asyncio.get_running_loop()
    done = asyncio.Event()
    loop.add_reader(pidfd, done.set)
    try:
        await done.wait()
    finally:
        loop.remove_reader(pidfd)


class Child:
    def __init__(self, pid: int, note: int, cgroup: str, leave_cgroup: Callable[[str], None]) -> None:
        loop = asyncio.get_running_loop()
        self.pid, self.cgroup = pid, cgroup
        self.ended: asyncio.Future[Ending] = loop.create_future()
        self._note, self._leave_cgroup = note, leave_cgroup
        self._pidfd = os.pidfd_open(pid)  # it is our child, so the pid is its own until we reap it
        loop.add_reader(self._pidfd, self._reap)

    def _reap(self) -> None:
        asyncio.get_running_loop().remove_reader(self._pidfd)
        status = os.waitid(os.P_PIDFD, self._pidfd, os.WEXITED)
        assert status
        signaled, report = status.si_code != os.CLD_EXITED, None
        if status.si_status == FAILED and (note := os.pread(self._note, 1 << 16, 0)).startswith(REPORT):
            report = Report(*marshal.loads(note[len(REPORT) :]))
        os.close(self._pidfd)
        os.close(self._note)
        self.ended.set_result(Ending(status.si_status + 128 * signaled, signaled, report))
        self._leave_cgroup(self.cgroup)

    def kill(self) -> None:
        """End it and everything that it started, in whatever session."""
        with contextlib.suppress(FileNotFoundError):
            cgroups.write(f"{self.cgroup}/cgroup.kill", 1)
        self.signal(signal.SIGKILL)  # it may not have joined its cgroup yet

    def signal(self, number: int) -> None:
        if not self.ended.done():
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._pidfd, number)

    def others(self) -> set[int]:
        """The other processes in its cgroup."""
        try:
            return {int(pid) for pid in cgroups.read(f"{self.cgroup}/cgroup.procs").split()} - {self.pid}
        except FileNotFoundError:
            return set()

    def signal_others(self, number: int, *, same_group: bool = False) -> None:
        """Each pid is pinned by a pidfd and then seen in the cgroup again, so a reused one is never hit."""
        with contextlib.ExitStack() as stack:
            pinned = {}
            for pid in self.others():
                with contextlib.suppress(ProcessLookupError):
                    if pid > 1 and (not same_group or os.getpgid(pid) == self.pid):
                        pinned[pid] = os.pidfd_open(pid)
                        stack.callback(os.close, pinned[pid])
            for pid in self.others() & pinned.keys():
                with contextlib.suppress(ProcessLookupError):
                    signal.pidfd_send_signal(pinned[pid], number)
