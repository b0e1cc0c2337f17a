"""What the router needs of the kernel for one sandbox. Nothing here touches the host's own network namespace."""

import asyncio
import contextlib
import fcntl
import os
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

from dsec_common import linux
from dsec_nodeagent.network import netlink

# From a range that is reserved and never routed, so they hide no real host.
SANDBOX, ROUTER, FIRST_NAME = "240.0.0.2", "240.0.0.1", "240.1.0.0"
LISTENER_PORT = 1
MTU = 65520
"""Each packet passes through Python, so they are as large as can be."""
BUFFER = 1 << 18

_NAME = b"eth0"
_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
_SIOCSIFFLAGS, _SIOCSIFADDR, _SIOCSIFMTU, _IFF_UP = 0x8914, 0x8916, 0x8922, 1
_SO_SNDBUFFORCE, _SO_RCVBUFFORCE = 32, 33


def tun(closing: contextlib.ExitStack) -> int:
    """The default route of this thread's namespace, for as long as the descriptor is open."""
    fd = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    closing.callback(os.close, fd)
    fcntl.ioctl(fd, _TUNSETIFF, struct.pack("16sH22x", _NAME, _TUN_WITHOUT_HEADER))
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        fcntl.ioctl(probe, _SIOCSIFMTU, struct.pack("16si20x", _NAME, MTU))
        fcntl.ioctl(probe, _SIOCSIFADDR, struct.pack("16sH2x4s16x", _NAME, socket.AF_INET, socket.inet_aton(SANDBOX)))
        fcntl.ioctl(probe, _SIOCSIFFLAGS, struct.pack("16sH22x", _NAME, _IFF_UP))
    netlink.add_default_route(_NAME.decode())
    return fd


def _make(closing: contextlib.ExitStack, init: int, near: int | None) -> list[int]:
    if near is None:
        linux.setns(init, linux.CLONE_NEWNET)
        near = tun(closing)
    linux.unshare(linux.CLONE_NEWNET)
    far = tun(closing)
    listener = closing.enter_context(socket.socket())
    for option in (_SO_SNDBUFFORCE, _SO_RCVBUFFORCE):
        listener.setsockopt(socket.SOL_SOCKET, option, BUFFER)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.bind((SANDBOX, LISTENER_PORT))
    listener.listen(1024)
    return [near, far, listener.fileno()]


async def make(closing: contextlib.ExitStack, init: int, near: int | None = None) -> list[int]:
    """A device in the namespace of the pidfd `init`, or `near`; and in a new one, a device and a listener."""
    thread = ThreadPoolExecutor(1)  # it ends after this job, so it need not find its way back
    job = thread.submit(_make, closing, init, near)
    thread.shutdown(wait=False)
    return await asyncio.wrap_future(job)


def name_the_resolver(init: int) -> None:
    """In place, in the layer that the platform gives every image, which nothing inside can reach."""
    with open(f"/proc/{init}/root/stage/top/etc/resolv.conf", "r+") as file:
        file.write(f"nameserver {ROUTER}\n")
