"""One end of a guest's network: IP packets pass between a descriptor and the link, and are dropped when that is busy.

In the guest the descriptor is the sandbox's TUN device. On the host it is a datagram socket, whose peer the
node's router takes for such a device. So a VM has no network card, and the same rules as a container.
"""

import asyncio
import contextlib
import os
import socket

from dsec_nodeagent.vm.link import Kind, Link
from dsec_schemas.fields import MIB

BACKLOG = 2 * MIB
_MAX_PACKET = 1 << 16
_SO_SNDBUFFORCE = 32


def socket_pair() -> tuple[int, int]:
    ends = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    for end in ends:
        end.setsockopt(socket.SOL_SOCKET, _SO_SNDBUFFORCE, BACKLOG)
    return ends[0].detach(), ends[1].detach()


class Cable:
    def __init__(self, link: Link) -> None:
        self._link = link
        self.fd: int | None = None

    def plug(self, fd: int | None) -> None:
        """Takes over `fd`, in place of any earlier one."""
        loop = asyncio.get_running_loop()
        if self.fd is not None:
            loop.remove_reader(self.fd)
            os.close(self.fd)
        self.fd = fd
        if fd is not None:
            loop.add_reader(fd, self._read, fd)

    def _read(self, fd: int) -> None:
        with contextlib.suppress(OSError):
            for _ in range(32):
                packet = os.read(fd, _MAX_PACKET)
                if self._link.backlog < BACKLOG:
                    self._link.send(Kind.PACKET, 0, packet)

    def deliver(self, packet: bytes) -> None:
        if self.fd is not None and 0 < len(packet) <= _MAX_PACKET:
            with contextlib.suppress(OSError):
                os.write(self.fd, packet)
