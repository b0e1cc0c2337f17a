"""A process that the launcher started for this keeper."""

import asyncio
import contextlib
import marshal
import os
import signal
import socket
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dsec_nodeagent.container import cgroups
from dsec_nodeagent.launcher.enter import FAILED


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
    def __init__(self, pid: int, channel: socket.socket, cgroup: str, leave_cgroup: Callable[[str], None]) -> None:
        loop = asyncio.get_running_loop()
        self.pid, self.cgroup = pid, cgroup
        self.ended: asyncio.Future[Ending] = loop.create_future()
        self._channel, self._leave_cgroup = channel, leave_cgroup
        self._pidfd = os.pidfd_open(pid)  # it is our child, so the pid is its own until we reap it
        loop.add_reader(self._pidfd, self._reap)

    def instruct(self, request: dict[str, Any], streams: Sequence[int]) -> None:
        """It waits for this. If it has died instead, `ended` says why."""
        note = os.memfd_create("request")
        try:
            os.write(note, marshal.dumps(request))
            with contextlib.suppress(ConnectionError):
                socket.send_fds(self._channel, [b"."], [note, *streams])
        finally:
            os.close(note)

    def _reap(self) -> None:
        asyncio.get_running_loop().remove_reader(self._pidfd)
        status = os.waitid(os.P_PIDFD, self._pidfd, os.WEXITED)
        assert status
        signaled, report = status.si_code != os.CLD_EXITED, None
        for _ in range(2 * (status.si_status == FAILED)):  # a request that it never read gives an error first
            with contextlib.suppress(OSError, EOFError):
                report = Report(*marshal.loads(self._channel.recv(1 << 16, socket.MSG_DONTWAIT)))
        os.close(self._pidfd)
        self._channel.close()
        self.ended.set_result(Ending(status.si_status + 128 * signaled, signaled, report))
        self._leave_cgroup(self.cgroup)

    def inner_pid(self) -> int | None:
        """Its number in the sandbox."""
        if self.ended.done():
            return None
        with open(f"/proc/self/fdinfo/{self._pidfd}", "rb") as info:
            return next((int(line.split()[-1]) for line in info if line.startswith(b"NSpid:")), None)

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
