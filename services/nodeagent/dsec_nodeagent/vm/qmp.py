"""QEMU's monitor protocol. A guest may have taken QEMU over, so what it says is bounded in size and in time."""

import asyncio
import contextlib
import json
import socket
from collections.abc import Callable
from typing import Any

from dsec_common.service import background
from dsec_schemas.errors import InfrastructureError

TIMEOUT = 120
MAX_LINE = 1 << 20


class QmpError(InfrastructureError):
    """QEMU refused a command, or has ended."""


class Qmp:
    def __init__(self, channel: socket.socket, on_event: Callable[[str, dict[str, Any]], None]) -> None:
        channel.setblocking(False)
        self._channel, self._on_event = channel, on_event
        self._turn = asyncio.Lock()
        self._unread = b""
        self._answer: asyncio.Future[dict[str, Any]] | None = None
        self._closed = False
        asyncio.get_running_loop().add_reader(channel.fileno(), self.read)

    async def call(self, command: str, arguments: dict[str, Any] | None = None, fd: int | None = None) -> Any:
        """If the caller gives up, the answer is still awaited, so that the next call does not get it."""
        message = json.dumps({"execute": command, "arguments": arguments or {}}).encode()
        answer = await asyncio.shield(background(self._exchange(message, fd)))
        if "return" not in answer:
            raise QmpError(f"QEMU failed at {command}: {str(answer.get('error', 'it has ended'))[:300]}")
        return answer["return"]

    async def _exchange(self, message: bytes, fd: int | None) -> dict[str, Any]:
        async with self._turn:
            self._answer = asyncio.get_running_loop().create_future()
            try:
                socket.send_fds(self._channel, [message], [] if fd is None else [fd])
                return await asyncio.wait_for(self._answer, TIMEOUT)
            except OSError:  # a timeout is one too
                self.close()
                return {}

    def read(self) -> None:
        """Take in all that has arrived."""
        with contextlib.suppress(BlockingIOError):
            try:
                data = b"" if self._closed else self._channel.recv(MAX_LINE)
                *lines, self._unread = (self._unread + data).split(b"\n")
                for line in lines:
                    self._take(dict(json.loads(line)))
            except (ConnectionError, ValueError, TypeError, RecursionError):
                data = b""
            if not data or len(self._unread) > MAX_LINE:
                self.close()

    def _take(self, message: dict[str, Any]) -> None:
        if "event" in message:
            self._on_event(str(message["event"]), dict(message.get("data", {})))
        elif "QMP" not in message and self._answer and not self._answer.done():
            self._answer.set_result(message)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            asyncio.get_running_loop().remove_reader(self._channel.fileno())
            self._channel.close()
            self._take({})
