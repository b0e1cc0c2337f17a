"""Two test hosts, a server and a node, joined by a fast link and a slow one.

Each is a network namespace with no other way out. They have no names, so they end with their last process.
A namespace belongs to a thread, and to the threads and processes that it starts.
"""

import contextlib
import fcntl
import os
import struct
import subprocess
import sys
import threading
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.harness import wire
from dsec_common import linux

RATE, DELAY = 1e9, 0.002
_TUNSETIFF, _TUNSETOFFLOAD = 0x400454CA, 0x400454D0
_TUN_WITH_OFFLOAD_HEADERS, _CHECKSUM_AND_TSO = 0x0001 | 0x1000 | 0x4000, 0x1 | 0x2


class Link(NamedTuple):
    name: str
    server: str
    """The server's address on this link."""


FAST, SLOW = Link("unthrottled", "192.0.2.1"), Link("1 Gbit/s, 2 ms each way", "192.0.2.5")


class Hosts(NamedTuple):
    server: int
    node: int


def _here() -> int:
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


@contextlib.contextmanager
def on(host: int | None) -> Iterator[None]:
    """Put this thread on a host, or on a new one."""
    home = _here()
    try:
        linux.unshare(linux.CLONE_NEWNET) if host is None else linux.setns(host, linux.CLONE_NEWNET)
        yield
    finally:
        linux.setns(home, linux.CLONE_NEWNET)
        os.close(home)


def _ip(*commands: str) -> None:
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


@contextlib.contextmanager
def two_hosts() -> Iterator[Hosts]:
    with contextlib.ExitStack() as stack:
        hosts, ends = [], []
        for _ in range(2):
            with on(None):
                hosts.append(_here())
                stack.callback(os.close, hosts[-1])
                ends.append(os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK))
                stack.callback(os.close, ends[-1])
                fcntl.ioctl(ends[-1], _TUNSETIFF, struct.pack("16sH22x", b"slow", _TUN_WITH_OFFLOAD_HEADERS))
                fcntl.ioctl(ends[-1], _TUNSETOFFLOAD, _CHECKSUM_AND_TSO)
        with on(hosts[0]):
            _ip(f"link add fast type veth peer name fast netns /proc/{threading.get_native_id()}/fd/{hosts[1]}")
        for number, host in enumerate(hosts):
            with on(host):
                _ip(
                    f"address add 192.0.2.{1 + number}/30 dev fast",
                    f"address add 192.0.2.{5 + number}/30 dev slow",
                    *(f"link set {device} up" for device in ("lo", "fast", "slow")),
                )
        command = ["setpriv", "--pdeathsig", "KILL", sys.executable, "-I", wire.__file__]
        cable = stack.enter_context(subprocess.Popen([*command, *map(str, [*ends, RATE, DELAY])], pass_fds=ends))
        stack.callback(cable.kill)
        yield Hosts(*hosts)
