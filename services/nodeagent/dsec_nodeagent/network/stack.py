"""Turning a sandbox's TCP packets into sockets, with the kernel's TCP.

Beside the sandbox's own device, the *near* one, there is a *far* one in an empty namespace with one listener.
A connection's first packet is held until its owner has decided on it, so a refusal is a real one. If it is let in,
its packets are turned around and copied between the two devices, and it arrives at the listener from a port that
stands for it.
"""

import asyncio
import contextlib
import fcntl
import os
import socket
import struct
import termios
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from dsec_nodeagent.network import packets
from dsec_nodeagent.network.devices import LISTENER_PORT, SANDBOX
from dsec_nodeagent.network.packets import ACK, HEADER, PORTS, RST, SYN, TCP

TURN = 32
"""Packets, before other sandboxes are served."""
REMEMBERED = 1024
"""Ended connections whose last packets may still come."""
HANDSHAKE_TIMEOUT = 30

_SANDBOX = socket.inet_aton(SANDBOX)
_buffer = memoryview(bytearray(1 << 16))
_closers = ThreadPoolExecutor(32)
"""Removing a device waits for the kernel, for tens of milliseconds."""


@dataclass(slots=True, eq=False)
class Flow:
    syn: bytes
    address: bytes
    own_port: int
    port: int
    number: int = 0
    """Its port on the far side, once it is let in."""
    arrival: asyncio.Future[socket.socket] | None = None

    @property
    def key(self) -> tuple[bytes, int, int]:
        return self.address, self.own_port, self.port


def abort(connection: socket.socket) -> None:
    """Close it with a reset, and drop what it has not sent."""
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()


async def flushed(connection: socket.socket) -> None:
    """Wait until its peer has all that was sent. Closed earlier, it would hold memory that no limit counts."""
    delay = 0.005
    while any(fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(4))):
        if error := connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            raise OSError(error, os.strerror(error))
        await asyncio.sleep(delay := min(2 * delay, 1))


class Stack:
    """Takes over the descriptors. `on_flow` must see to it that `end` is called; `on_other` gets what is not TCP."""

    def __init__(self, fds: list[int], on_flow: Callable[[Flow], None], on_other: Callable[[bytes], None]) -> None:
        self._near, self._far = fds[:2]
        self._listener = socket.socket(fileno=fds[2])
        self._listener.setblocking(False)
        self._on_flow, self._on_other = on_flow, on_other
        self._flows: dict[tuple[bytes, int, int], Flow] = {}
        self._numbered: dict[int, Flow] = {}
        self._ended: dict[Flow, None] = {}
        self._last_number = 0
        self._closed = False
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._near, self._read, self._near, self._from_sandbox)
        self._loop.add_reader(self._far, self._read, self._far, self._to_sandbox)
        self._loop.add_reader(self._listener.fileno(), self._accept)

    def _read(self, device: int, handle: Callable[[memoryview], None], count: int = TURN) -> None:
        for _ in range(count):
            try:
                packet = _buffer[: os.readv(device, [_buffer])]
            except BlockingIOError:
                return
            except OSError:  # the device is gone
                self._loop.remove_reader(device)
                return
            if packets.is_plain(packet) and packet[12:16] == _SANDBOX:
                handle(packet)

    def _write(self, device: int, packet: bytes | memoryview) -> None:
        if not self._closed:
            with contextlib.suppress(OSError):
                os.write(device, packet)

    def send(self, packet: bytes) -> None:
        self._write(self._near, packet)

    def _from_sandbox(self, packet: memoryview) -> None:
        if packet[9] != TCP:
            self._on_other(bytes(packet[:1024]))
            return
        own_port, port = PORTS.unpack_from(packet, HEADER)
        key = bytes(packet[16:20]), own_port, port
        flow = self._flows.get(key)
        if packet[33] & (SYN | ACK | RST) == SYN and (not flow or flow in self._ended):
            self._flows[key] = flow = Flow(bytes(packet[: HEADER + 60]), *key)
            self._on_flow(flow)
        elif flow and flow.number:
            packets.turn_around(packet, flow.number, LISTENER_PORT)
            self._write(self._far, packet)
        elif not flow and not packet[33] & RST:
            self.send(packets.reset(bytes(packet[: HEADER + 20])))

    def _to_sandbox(self, packet: memoryview) -> None:
        if packet[9] == TCP and (flow := self._numbered.get(PORTS.unpack_from(packet, HEADER)[1])):
            packets.turn_around(packet, flow.port, flow.own_port)
            self._write(self._near, packet)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            connection, (_, number) = self._listener.accept()
            connection.setblocking(False)
            if (flow := self._numbered.get(number)) and flow.arrival and not flow.arrival.done():
                flow.arrival.set_result(connection)
            else:
                abort(connection)

    async def let_in(self, flow: Flow) -> socket.socket:
        """Our end of the connection. `end` closes it."""
        while not flow.number or flow.number in self._numbered:
            flow.number = self._last_number = self._last_number % 65535 + 1
        self._numbered[flow.number], flow.arrival = flow, self._loop.create_future()
        packets.turn_around(syn := memoryview(bytearray(flow.syn)), flow.number, LISTENER_PORT)
        self._write(self._far, syn)
        async with asyncio.timeout(HANDSHAKE_TIMEOUT):
            return await flow.arrival

    def end(self, flow: Flow) -> None:
        """Reset it, unless it has been closed in good order."""
        if not flow.arrival:
            del self._flows[flow.key]
            self.send(packets.reset(flow.syn))
            return
        if flow.arrival.done() and not flow.arrival.cancelled():
            abort(flow.arrival.result())
        self._ended[flow] = None
        if len(self._ended) > REMEMBERED:
            del self._ended[oldest := next(iter(self._ended))], self._numbered[oldest.number]
            if self._flows.get(oldest.key) is oldest:
                del self._flows[oldest.key]

    def deliver(self) -> None:
        """Pass on what is waiting for the sandbox, such as resets."""
        self._read(self._far, self._to_sandbox, 2048)

    def close(self) -> None:
        self._closed = True
        for fd in (self._near, self._far, self._listener.fileno()):
            self._loop.remove_reader(fd)
        self._listener.close()
        for fd in (self._near, self._far):
            _closers.submit(os.close, fd)
