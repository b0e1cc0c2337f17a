"""Starting a process in a container: fork, join it, give up every privilege, and only then read the request.

The keeper sends the request straight to the child, over a socket, so nothing of one sandbox is left in the heap
that the next one's child inherits. If the child cannot do as asked, it answers with a report: (stage, errno,
message), where the stage is "enter" (ours) or "run" (the sandbox's). The socket closes before sandboxed code runs.
"""

import _socket
import errno
import fcntl
import marshal
import os
import resource
import sys

from dsec_common import linux
from dsec_nodeagent.launcher import calls, kernel
from dsec_nodeagent.launcher.build import OWN_NAMESPACES

# CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID, SETPCAP, NET_BIND_SERVICE, NET_RAW, SYS_CHROOT,
# AUDIT_WRITE and SETFCAP, all of them over the sandbox's own user namespace only.
CAPABILITIES = (0, 1, 3, 4, 5, 6, 7, 8, 10, 13, 18, 29, 31)
FAILED = 126

_TIOCSCTTY = 0x540E


class Confinement:
    """What this launcher's children give up. Making one gives up the part that they can inherit."""

    def __init__(self, allowlist: bytes, taken_away: bytes) -> None:
        with open("/proc/sys/kernel/cap_last_cap", "rb") as last:
            self._dropped = [number for number in range(int(last.read()) + 1) if number not in CAPABILITIES]
        self._kept = sum(1 << number for number in CAPABILITIES)
        self._taken_away = kernel.Filter(taken_away)
        kernel.write_file("/proc/self/oom_score_adj", "500")  # out of memory, the host picks them before any service
        os.setgroups([])
        for limit in (resource.RLIMIT_RTPRIO, resource.RLIMIT_NICE):  # the operator's would let it outrank its class
            resource.setrlimit(limit, (0, 0))
        kernel.Filter(allowlist).load()

    def apply(self, user_namespace: int) -> None:
        linux.setns(user_namespace, linux.CLONE_NEWUSER)
        os.setresgid(0, 0, 0)
        os.setresuid(0, 0, 0)
        linux.prctl(linux.PR_SET_DUMPABLE, 0)
        for number in self._dropped:
            linux.prctl(linux.PR_CAPBSET_DROP, number)
        self._taken_away.load()
        kernel.set_capabilities(self._kept)


def start(confinement: Confinement, cgroup: str, v1_tasks: list[str], visible: bool, fds: list[int]) -> int:
    """Returns the child's pid. A child that is not `visible` stays out of the sandbox's pid namespace."""
    init, user_namespace, channel, *other_network = fds
    directory = os.open(cgroup, os.O_PATH)
    if visible:
        linux.setns(init, linux.CLONE_NEWPID)
    try:
        pid = kernel.fork(linux.CLONE_INTO_CGROUP, directory)
    except BlockingIOError:  # the sandbox has used all its pids; moving in is slower, but always allowed
        pid = kernel.fork()
        v1_tasks = [*v1_tasks, f"{cgroup}/cgroup.procs"]
    if pid:
        return pid
    stage = "enter"
    try:
        for path in v1_tasks:  # a thread that moves itself skips the lock that `cgroup.procs` waits on
            kernel.write_file(path, "0")
        linux.setns(init, OWN_NAMESPACES | linux.CLONE_NEWNS)
        for namespace in other_network:
            linux.setns(namespace, linux.CLONE_NEWNET)
        linux.unshare(linux.CLONE_NEWCGROUP)
        os.setsid()
        channel, user_namespace = _arrange([], (), channel, user_namespace)
        sys.path, sys.meta_path = [], []  # from here an import would load the sandbox's code
        confinement.apply(user_namespace)
        os.close(user_namespace)
        keeper = _socket.socket(fileno=channel)
        _, (note, *streams) = kernel.receive(keeper, 1)
        request = marshal.loads(os.pread(note, os.fstat(note).st_size, 0))
        (channel,) = _arrange(streams, request.get("numbers", (0, 1, 2)), channel)
        if request.get("terminal"):
            fcntl.ioctl(0, _TIOCSCTTY, 0)
        stage = "run"
        calls.carry_out(request)
        os._exit(0)
    except BaseException as error:
        number = errno.ENOMEM if isinstance(error, MemoryError) else getattr(error, "errno", None) or errno.EINVAL
        os.write(channel, marshal.dumps((stage, number, calls.describe(error))))
    finally:
        os._exit(FAILED)


def _arrange(streams: list[int], numbers: tuple[int, ...], *kept: int) -> list[int]:
    """Give `streams` their numbers and close all else but `kept`, whose new numbers are returned."""
    floor = max([2, *numbers, *streams, *kept]) + 1
    kernel.close_from(floor)
    moved = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, floor) for fd in (*kept, *streams)]
    os.closerange(0, floor)
    for fd, number in zip(moved[len(kept) :], numbers, strict=True):
        os.dup2(fd, number)
    kernel.close_from(floor + len(kept))
    return moved[: len(kept)]
