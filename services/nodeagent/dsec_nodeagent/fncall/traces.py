"""What a call can leave in a lane, as seen from the host. Each reading is compared with that of an unused lane."""

import os

from dsec_nodeagent.container.runtime import Container
from dsec_nodeagent.fncall import roots

_NETWORK = ("dev", "snmp", "ip6_flowlabel")


class Traces:
    def __init__(self, container: Container, interpreter: int) -> None:
        self._interpreter = interpreter
        init = f"/proc/{container.blank.pid}"
        self._scratch = f"{init}/root{roots.SCRATCH}"
        self._fds: list[int] = []
        paths = [f"{container.group.path('pids')}/pids.current", f"{init}/net/sockstat"]
        try:
            for path in [*paths, *(path for name in _NETWORK if os.path.exists(path := f"{init}/net/{name}"))]:
                self._fds.append(os.open(path, os.O_RDONLY))
        except OSError:
            self.close()
            raise

    def has_processes(self) -> bool:
        """Besides the interpreter and its threads. One that has ended and is not yet reaped counts."""
        tasks = int(os.pread(self._fds[0], 32, 0))
        return tasks != 1 and tasks != len(os.listdir(f"/proc/{self._interpreter}/task"))

    def network(self) -> list[bytes]:
        """The number of sockets, and the counters. Ports in TIME_WAIT and cached routes all take a packet."""
        sockets = os.pread(self._fds[1], 64, 0).partition(b"\n")[0]  # its other lines are the host's
        return [sockets, *(os.pread(fd, 8192, 0) for fd in self._fds[2:])]

    def files(self) -> list[object]:
        """To write anywhere, the overlay first copies the directories above it into `upper`."""
        found: list[object] = []
        for name in roots.WRITABLE:
            path = f"{self._scratch}/{name}"
            info = os.stat(path)
            # The size of a directory in tmpfs counts its entries.
            found += [info, info.st_atime_ns, info.st_mtime_ns, info.st_ctime_ns, os.listxattr(path)]
        return found

    def close(self) -> None:
        while self._fds:
            os.close(self._fds.pop())
