"""What a cluster holds on the host, for tests that look for leaks."""

import contextlib
import os
import signal
from pathlib import Path


def processes(cluster, word):
    """The pids of the cluster's own processes whose command line holds `word`."""
    service = cluster.service("lifecycle")["pid"]
    own = Path(f"/proc/{service}/cgroup").read_text()
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if word.encode() in (entry / "cmdline").read_bytes() and (entry / "cgroup").read_text() == own:
                found.append(int(entry.name))
    return found


def resident(cluster):
    """Bytes of memory that the keepers hold."""
    pages = [Path(f"/proc/{pid}/statm").read_text().split()[1] for pid in processes(cluster, "dsec_nodeagent.keeper")]
    return sum(map(int, pages)) * 4096


def cgroups(sandbox_id):
    return [top for top, _, _ in os.walk("/sys/fs/cgroup") if top.endswith(f"/{sandbox_id}")]


def running(marker):
    """Whether any process on the host has `marker` among its arguments."""
    for entry in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if marker.encode() in entry.read_bytes().split(b"\0"):
                return True
    return False


def kill(cluster, word, number=signal.SIGKILL, only=lambda pid: True):
    """Signal the cluster's processes that `processes` finds. Each is pinned, then found again."""
    pinned = {pid: os.pidfd_open(pid) for pid in processes(cluster, word) if only(pid)}
    assert pinned
    still = processes(cluster, word)
    for pid, pidfd in pinned.items():
        if pid in still:
            signal.pidfd_send_signal(pidfd, number)
        os.close(pidfd)
