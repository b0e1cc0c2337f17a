"""An HTTP server behind a worker's listener: see `dsec_schemas.listening`."""

import asyncio
import http.client
import os
import urllib.parse
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any, Self

import h11
from pydantic_core import to_json

from dsec.channel import Channel
from dsec.connection import abandon
from dsec.operation import Operation
from dsec_schemas import listening, wire
from dsec_schemas.errors import InfrastructureError
from dsec_schemas.operations import Connect, Start
from dsec_schemas.rollouts import PORT
from dsec_schemas.trajectories import MAX_DATA

LISTENER = "listener-0"
MAX_HEAD = 16 << 10


class Refusal(Exception):
    """A request that gets an HTTP error."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass
class Request:
    number: int
    """Of its connection. It is the same after a restart of this service."""
    method: str = ""
    path: str = ""
    query: dict[str, str] = field(default_factory=dict)
    headers: dict[bytes, bytes] = field(default_factory=dict)
    body: bytearray = field(default_factory=bytearray)
    refusal: Refusal | None = None


@dataclass(frozen=True)
class Response:
    status: int
    body: bytes
    content_type: str = "application/json"

    @classmethod
    def of(cls, value: Any, status: int = 200) -> Self:
        return cls(status, to_json(value))

    @classmethod
    def error(cls, status: int, error: Exception) -> Self:
        return cls.of({"error": {"message": str(error), "type": type(error).__name__}}, status)

    def __bytes__(self) -> bytes:
        head = (
            f"HTTP/1.1 {self.status} {http.client.responses.get(self.status, '')}\r\n"
            f"Content-Type: {self.content_type}\r\nContent-Length: {len(self.body)}\r\nConnection: close\r\n\r\n"
        )
        return head.encode() + self.body


class _Incoming:
    def __init__(self, number: int) -> None:
        self.request = Request(number)
        self._parser = h11.Connection(h11.SERVER, MAX_HEAD)

    def feed(self, data: bytes) -> bool:
        """True once the request is whole, or refused. No data means that no more will come."""
        self._parser.receive_data(data)
        try:
            while (event := self._parser.next_event()) is not h11.NEED_DATA:
                if isinstance(event, h11.EndOfMessage):
                    return True
                self._take(event)
        except (h11.RemoteProtocolError, ValueError) as error:
            self.request.refusal = Refusal(400, f"the request is not valid HTTP: {error}")
        except Refusal as refusal:
            self.request.refusal = refusal
        return self.request.refusal is not None

    def _take(self, event: object) -> None:
        request = self.request
        if isinstance(event, h11.Request):
            target = urllib.parse.urlsplit(event.target.decode())
            request.method, request.path, request.headers = event.method.decode(), target.path, dict(event.headers)
            request.query = dict(urllib.parse.parse_qsl(target.query))
        elif isinstance(event, h11.Data):
            request.body += event.data
        else:
            raise Refusal(400, "the connection was closed before a request came")
        if max(len(request.body), int(request.headers.get(b"content-length", 0))) > MAX_DATA:
            raise Refusal(413, f"a request's body has at most {MAX_DATA:,} bytes")


class Port:
    def __init__(self, worker: Channel, awake: asyncio.Event) -> None:
        """Nothing is asked of the worker unless `awake` is set, so a paused one costs nothing and stays paused."""
        self._op = Operation(worker, LISTENER, Start(op=LISTENER, action=Connect(kind="listen", port=PORT)))
        self._awake = awake
        self._incoming: dict[int, _Incoming] = {}

    async def _read(self) -> bytes:
        await self._awake.wait()
        block, _ = await self._op.read(follow=True)
        if self._op.exit:
            raise InfrastructureError("the worker's listener has ended")
        await self._awake.wait()
        return block

    async def _synchronise(self) -> bytearray:
        """Start the listener or join it, and skip what it said to an earlier process."""
        await self._op.start(more_input=True, detach=True)
        mark, buffer = listening.frame(listening.SYNC, 0, os.urandom(16)), bytearray()
        asking = asyncio.create_task(self._op.write(memoryview(mark)))  # it may take no input until it is read
        try:
            while (position := buffer.find(mark)) < 0:
                buffer = buffer[-len(mark) :] + await self._read()
                if asking.done():
                    asking.result()
            await asking
        finally:
            abandon(asking)
        return buffer[position + len(mark) :]

    async def requests(self) -> AsyncIterator[Request | None]:
        """First those that were open already, then None, then each new one."""
        buffer = await self._synchronise()
        while True:
            for kind, number, data in listening.take_frames(buffer):
                if kind == listening.SYNC:
                    yield None
                elif request := self._receive(kind, number, data):
                    yield request
            buffer += await self._read()

    def _receive(self, kind: int, number: int, data: bytes) -> Request | None:
        """What a connection sends after its request is ignored."""
        if kind == listening.OPEN:
            self._incoming[number] = _Incoming(number)
        elif number in self._incoming and self._incoming[number].feed(data):
            return self._incoming.pop(number).request
        return None

    async def respond(self, request: Request, response: Response) -> None:
        """Once this returns the request will not come again. A frame is one message, so a crash tears none."""
        data, size = bytes(response), wire.CHUNK - listening.HEADER.size
        for start in range(0, len(data), size):
            kind = listening.LAST if start + size >= len(data) else listening.PART
            await self._op.write(memoryview(listening.frame(kind, request.number, data[start : start + size])))
