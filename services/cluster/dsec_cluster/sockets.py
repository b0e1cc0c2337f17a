"""Having the kernel end a server's connections to a host that has gone.

nats-server 2.9.10 sends no ping over a connection that it has messages for. So for many minutes a lost host would
keep its share of every queue's requests, and on its return be turned away as a duplicate.
"""

import contextlib
import os
import socket

from dsec_common import linux

SILENCE = 6
"""Seconds for which what was sent may go unacknowledged."""
_PIDFD_GETFD = 438


def limit_silence(server: int, known: set[str]) -> set[str]:
    """For a child of ours. Returns the descriptors to pass as `known` next time.

    Where the host forbids reaching into a child, nothing changes.
    """
    found = set()
    with contextlib.suppress(OSError), open(os.pidfd_open(server), "rb") as pidfd:
        for number in os.listdir(f"/proc/{server}/fd"):
            with contextlib.suppress(OSError):  # it has been closed, or is not TCP
                found.add(name := os.readlink(f"/proc/{server}/fd/{number}"))
                if name.startswith("socket:") and name not in known:
                    _limit(linux.check(linux.libc.syscall(_PIDFD_GETFD, pidfd.fileno(), int(number), 0), "getfd"))
    return found


def _limit(fd: int) -> None:
    try:
        with socket.fromfd(fd, socket.AF_INET, socket.SOCK_STREAM) as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, SILENCE * 1000)
    finally:
        os.close(fd)
