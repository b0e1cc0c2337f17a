"""Clearing a cluster away: its processes, mounts, loop devices, cgroups and run directory.

It works from the saved state alone and may be repeated, so it serves after any crash.
"""

import contextlib
import functools
import os
import select
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from dsec_cluster import ClusterError, cgroups, mounts, programs, swap
from dsec_cluster.state import Service, State
from dsec_common import linux

GRACE = 10
"""Seconds that a service has to end by itself."""
PATIENCE = 120
"""Seconds that the kernel has to end thousands of sandboxes."""


def reap() -> Iterator[tuple[int, int]]:
    """The pid and exit code of each child that has ended."""
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended[0], os.waitstatus_to_exitcode(ended[1])


def _wait(done: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while True:
        finished = done()
        list(reap())  # a pid namespace cannot end while an orphan of it is our zombie
        if finished or time.monotonic() > deadline:
            return finished
        time.sleep(0.005)


def _members(top: Path | None) -> list[int]:
    """A host without a node has no cgroup: its services are the supervisor's children, and die with it."""
    if top:
        return cgroups.members(top / cgroups.SERVICES)
    return [int(pid) for pid in Path("/proc/thread-self/children").read_text().split()]


def _terminate(services: list[Service], top: Path | None) -> None:
    with contextlib.ExitStack() as stack:
        pidfds = []
        for pid in (service.pid for service in services if service.pid):
            with contextlib.suppress(ProcessLookupError):
                pidfd = os.pidfd_open(pid)
                stack.callback(os.close, pidfd)
                if pid in _members(top):  # else the number has passed to a stranger
                    signal.pidfd_send_signal(pidfd, signal.SIGTERM)
                    pidfds.append(pidfd)
        if not _wait(lambda: len(select.select(pidfds, [], [], 0)[0]) == len(pidfds), GRACE):
            for pidfd in pidfds:
                with contextlib.suppress(ProcessLookupError):
                    signal.pidfd_send_signal(pidfd, signal.SIGKILL)


def _end_processes(state: State, top: Path | None) -> None:
    for last in (False, True):
        turn = [service for service in state.services if (service.name == programs.NATS) == last]
        _terminate(turn, top)
    if not top:
        return
    cgroups.kill(top)
    if not _wait(lambda: not cgroups.populated(top), PATIENCE):
        raise ClusterError(f"processes in {top} are stuck in the kernel; run `dsec down` again later")


def _unmount(directory: Path) -> None:
    def left() -> list[Path]:
        return [mount.point for mount in mounts.table() if mount.point.is_relative_to(directory)]

    for point in reversed(left()):
        with contextlib.suppress(OSError):  # it may have gone with its parent
            linux.umount(str(point), linux.MNT_DETACH)
    if stuck := left():
        raise ClusterError(f"cannot unmount {stuck[0]}")


def _sweep(state: State) -> list[str]:
    """Have each node release what outlives its processes. Returns what went wrong."""
    sweeps = {
        node: subprocess.Popen(
            programs.python("dsec_nodeagent.sweep"),
            env=programs.environment(state, node),
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
        )
        for node in state.nodes
    }
    problems = []
    for node, sweep in sweeps.items():
        complaint = sweep.communicate()[1].decode(errors="replace").strip()
        if sweep.returncode:
            problems.append(f"sweeping node {node} failed: {complaint}")
    return problems


def _removed(top: Path) -> bool:
    try:
        cgroups.remove(top)
    except OSError:  # a v1 cgroup stays busy for a moment after its last process
        return False
    return True


def teardown(state: State) -> None:
    tops = {key: Path(top) for key, top in state.cgroups.items()}
    _end_processes(state, tops.get(cgroups.UNIFIED))
    problems = _sweep(state) if tops else []
    _unmount(state.run_dir)
    for top in tops.values():
        if not _wait(functools.partial(_removed, top), GRACE):
            raise ClusterError(f"cannot remove the cgroup {top}; run `dsec down` again later")
    if tops:
        cgroups.restore(tops[cgroups.UNIFIED].parent)
    if state.at_home and state.run_dir.exists():
        swap.remove(state.run_dir)
        shutil.rmtree(state.run_dir)
    state.cgroups, state.services = {}, []
    state.save()
    if problems:
        raise ClusterError("\n".join(problems))
