"""The node's own network, as all of a router's sandboxes share it."""

import asyncio
import contextlib
import resource
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address
from typing import TypeVar
from urllib.parse import urlsplit

from dsec_nodeagent.network import netlink
from dsec_nodeagent.network.devices import BUFFER
from dsec_nodeagent.network.policy import Address
from dsec_nodeagent.network.settings import NetworkSettings

T = TypeVar("T")

MAX_CONNECTIONS, MAX_WHEN_CROWDED = 512, 8
"""For each sandbox. The second holds once half of the router's descriptors are taken."""
THREADS, THREADS_EACH = 128, 8
CONNECT_TIMEOUT = 10
KEPT_FOR, MAX_KEPT = 30.0, 4096

LOOK_UPS, FETCHES = ThreadPoolExecutor(THREADS), ThreadPoolExecutor(THREADS)
"""Apart, so that a slow package index holds up no name."""


class Share:
    """One sandbox's part of the threads that do what blocks."""

    def __init__(self, threads: ThreadPoolExecutor) -> None:
        self._threads, self._slots = threads, asyncio.Semaphore(THREADS_EACH)

    async def run(self, work: Callable[[], T]) -> T:
        await self._slots.acquire()
        job = asyncio.wrap_future(self._threads.submit(work))
        job.add_done_callback(self._done)
        return await asyncio.shield(job)  # the thread is taken until the job ends, whoever waits for it

    def _done(self, job: asyncio.Future[T]) -> None:
        self._slots.release()
        job.exception()


def _look_up(name: str) -> list[Address]:
    try:
        found = socket.getaddrinfo(name.encode(), None, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        if error.errno in (socket.EAI_NONAME, socket.EAI_NODATA):
            return []
        raise
    return sorted(dict.fromkeys(ip_address(item[4][0]) for item in found), key=lambda address: address.version)


class Outside:
    def __init__(self, settings: NetworkSettings) -> None:
        self.connections = 0
        self._crowded = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4
        self._names: dict[str, tuple[float, list[Address]]] = {}
        self._bus = [host for url in settings.url.split(",") if (host := urlsplit(url.strip()).hostname)]

    @property
    def allowance(self) -> int:
        return MAX_CONNECTIONS if self.connections < self._crowded else MAX_WHEN_CROWDED

    async def resolve(self, name: str, share: Share) -> list[Address]:
        """Empty if there is no such name. Raises `OSError` if that is not known."""
        if name not in self._names or self._names[name][0] < time.monotonic():
            addresses = await share.run(lambda: _look_up(name))
            if len(self._names) >= MAX_KEPT:
                self._names.clear()
            self._names[name] = time.monotonic() + KEPT_FOR, addresses
        return self._names[name][1]

    async def is_ours(self, address: Address, share: Share) -> bool:
        """Whether it is the node's or the bus's."""
        with contextlib.suppress(OSError):  # without a route, connecting fails
            if not netlink.is_elsewhere(address):
                return True
        return any([address in await self.resolve(host, share) for host in self._bus])

    async def connect(self, address: Address, port: int) -> socket.socket:
        with contextlib.ExitStack() as undo:
            outer = undo.enter_context(socket.socket(socket.AF_INET if address.version == 4 else socket.AF_INET6))
            outer.setblocking(False)
            outer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            outer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, BUFFER)
            async with asyncio.timeout(CONNECT_TIMEOUT):
                await asyncio.get_running_loop().sock_connect(outer, (str(address), port))
            undo.pop_all()
        return outer
