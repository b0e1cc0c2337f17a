"""Having the kernel end a server's connections to clients whose host has gone.

nats-server 2.9.10 sends no ping over a connection that it has messages for, so a lost node would keep its share of
every queue's requests for many minutes.
"""

import contextlib
import os
import socket

from dsec_common import linux

SILENCE = 6
"""Seconds for which what was sent may go unacknowledged."""
_PIDFD_GETFD = 438


def limit_silence(server: int, port: int) -> None:
    """For a child of ours. Later connections inherit it. Where the host forbids reaching into a child, none has it."""
    with contextlib.suppress(OSError), open(os.pidfd_open(server), "rb") as pidfd:
        for number in os.listdir(f"/proc/{server}/fd"):
            with contextlib.suppress(OSError):  # it has been closed, or is not TCP
                fd = linux.check(linux.libc.syscall(_PIDFD_GETFD, pidfd.fileno(), int(number), 0), "copy a socket")
                try:
                    _limit(fd, port)
                finally:
                    os.close(fd)


def _limit(fd: int, port: int) -> None:
    with socket.fromfd(fd, socket.AF_INET6, socket.SOCK_STREAM) as connection:
        if connection.getsockname()[1:2] == (port,):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, SILENCE * 1000)
