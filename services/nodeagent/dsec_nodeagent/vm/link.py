"""Frames between a keeper and its guest, on one virtio serial port.

Each has a kind, the number of the operation or request that it belongs to, and data. An operation's input and
output each have a window, so one that nobody reads holds up no other.
"""

import asyncio
import enum
import os
import struct
from collections.abc import Callable

from dsec_schemas.events import Assigned
from dsec_schemas.fields import KIB, MIB
from dsec_schemas.wire import Message

PORT = "org.dsec.agent"
WINDOW = 512 * KIB
"""How many bytes may be sent beyond those that the other side has given credit for."""
MAX_DATA = 2 * MIB
MAX_UNSENT = 256 * MIB
HEADER = struct.Struct("<BII")
COUNT = struct.Struct("<I")


class Kind(enum.IntEnum):
    # Requests of the host. Each is answered by END.
    SETUP = 1
    REFRESH = 2
    START = 3
    CLOSE_SHELL = 4
    CONSOLE = 5
    SYNC = 6
    # From the host, without an answer.
    NETWORK = 9
    INPUT = 10
    INPUT_END = 11
    CONTROL = 12
    CANCEL = 13
    # From the guest.
    HELLO = 20
    STARTED = 21
    STDOUT = 22
    STDERR = 23
    INPUT_CLOSED = 24
    END = 25
    # Both ways.
    CREDIT = 30
    PING = 31
    PACKET = 32


class Refresh(Message):
    """What a guest that was saved must not keep."""

    time_ns: int
    entropy: str
    hostname: str | None = None
    """Given to a new sandbox, in which the operations of the one that was saved are nobody's."""


class Setup(Message):
    order: Assigned
    fresh: Refresh
    slots: list[str]
    """The PCI address of each layer."""
    dax: bool


class NetworkSetup(Message):
    """Give the sandbox a network device, and these variables."""

    env: dict[str, str]


class Violation(Exception):
    """The other side has broken the protocol."""


class Link:
    """`receive` may raise `Violation`, whose text then goes to `broken`. Nothing more is read until `reset`."""

    def __init__(self, fd: int, receive: Callable[[int, int, bytes], None], broken: Callable[[str], None]) -> None:
        os.set_blocking(fd, False)
        self._fd, self._receive, self._broken = fd, receive, broken
        self._loop = asyncio.get_running_loop()
        self._unsent, self._unread = bytearray(), bytearray()
        self._held = self._writing = self._closed = False
        self._loop.add_reader(fd, self.read)

    @property
    def backlog(self) -> int:
        return len(self._unsent)

    def send(self, kind: Kind, number: int = 0, data: bytes = b"") -> None:
        if self._closed:
            return
        if len(self._unsent) > MAX_UNSENT:
            self._break("it does not read what it is sent")
            return
        self._unsent += HEADER.pack(kind, number, len(data))
        self._unsent += data
        if not self._writing:
            self._flush()

    def hold(self, held: bool) -> None:
        """While a guest is being saved, QEMU would still take bytes for it, and lose them."""
        self._held = held
        self._flush()

    def _flush(self) -> None:
        try:
            while self._unsent and not self._held:
                del self._unsent[: os.write(self._fd, self._unsent)]
        except BlockingIOError:
            pass
        except OSError as error:
            self._break(str(error))
        if self._writing != (wanted := bool(self._unsent) and not self._held):
            self._writing = wanted
            if wanted:
                self._loop.add_writer(self._fd, self._flush)
            else:
                self._loop.remove_writer(self._fd)

    def read(self) -> None:
        if self._closed:
            return
        try:
            for _ in range(64):  # a guest's port gives one page at a time
                if not (data := os.read(self._fd, 1 << 16)):
                    raise Violation("it closed its port")
                self._unread += data
                self._parse()
                if self._closed:
                    return
        except BlockingIOError:
            pass
        except (Violation, OSError) as error:
            self._break(str(error))

    def _parse(self) -> None:
        unread = self._unread
        while len(unread) >= HEADER.size and not self._closed:
            kind, number, size = HEADER.unpack_from(unread)
            if size > MAX_DATA:
                raise Violation(f"it sent a frame of {size:,} bytes")
            if len(unread) < (end := HEADER.size + size):
                return
            data = bytes(unread[HEADER.size : end])
            del unread[:end]
            self._receive(kind, number, data)

    def position(self) -> tuple[bytes, bytes]:
        """The part of a frame that has arrived, and all that is still to be sent."""
        self.read()
        return bytes(self._unread), bytes(self._unsent)

    def go_on_from(self, unread: bytes, unsent: bytes) -> None:
        self._unread += unread
        self._unsent += unsent
        self._flush()

    def _break(self, cause: str) -> None:
        self.close()
        self._broken(cause)

    def reset(self) -> None:
        """Begin anew, for another process at the other end."""
        self.close()
        self._closed = False
        self._loop.add_reader(self._fd, self.read)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._unsent.clear()
            self._unread.clear()
            self._flush()
            self._loop.remove_reader(self._fd)
