"""A sandbox's QEMU process, seen from the host."""

import os
import signal
from pathlib import Path

from tests import host


def processes(sandbox):
    pids = {pid for top in host.cgroups(sandbox.id) for file in Path(top).rglob("cgroup.procs") for pid in read(file)}
    return [Path("/proc", pid) for pid in pids]


def read(path):
    try:
        return path.read_text().split()
    except FileNotFoundError:
        return []


def status(sandbox):
    (process,) = processes(sandbox)
    return dict(line.split(":\t") for line in (process / "status").read_text().splitlines() if ":\t" in line)


def private_memory(sandbox):
    return int(status(sandbox)["RssAnon"].split()[0]) << 10


def kill(sandbox):
    (process,) = processes(sandbox)
    with open(os.pidfd_open(int(process.name)), "rb") as pidfd:
        assert processes(sandbox) == [process]
        signal.pidfd_send_signal(pidfd.fileno(), signal.SIGKILL)
