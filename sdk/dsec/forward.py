"""A local address for a port inside a sandbox. Connections travel over the bus, so it works from anywhere."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Any, Self

from dsec.blocking import Blocking, Forwarded, blocking
from dsec.channel import Channel
from dsec.operation import Operation
from dsec_schemas import wire
from dsec_schemas.errors import Error, InvalidRequest
from dsec_schemas.operations import Connect


class AsyncForward:
    """Prints as `host:port`, and unpacks as `(host, port)`."""

    host = "127.0.0.1"
    port: int

    def __init__(self, channel: Channel, port: int) -> None:
        self._channel, self._action = channel, wire.build(Connect, port=port)
        self._carrying: set[asyncio.Task[None]] = set()

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    def __iter__(self) -> Iterator[Any]:
        return iter(self.address)

    def __repr__(self) -> str:
        return f"AsyncForward({self}, port {self._action.port} inside)"

    @property
    def address(self) -> tuple[str, int]:
        return self.host, self.port

    @property
    def url(self) -> str:
        return f"http://{self}"

    async def listen(self, port: int) -> None:
        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._carrying.add(task := asyncio.create_task(self._carry(reader, writer)))
            task.add_done_callback(self._carrying.discard)

        try:
            self._server = await asyncio.start_server(accept, self.host, port, limit=wire.CHUNK)
        except (OSError, OverflowError) as error:
            raise InvalidRequest(f"cannot listen on local port {port}: {error}") from None
        self.port = self._server.sockets[0].getsockname()[1]

    async def _carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(Error, OSError):
            op = await self._channel.operation(self._action)
            with contextlib.ExitStack() as stack:
                stack.callback(op.release)
                await op.start(more_input=True, detach=True)
                sending = asyncio.create_task(_send(reader, op))
                try:
                    while not op.exit:
                        block, _ = await op.read(follow=True)
                        writer.write(block)
                        await writer.drain()
                finally:
                    sending.cancel()

    async def close(self) -> None:
        self._server.close()
        for task in self._carrying:
            task.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


async def _send(reader: asyncio.StreamReader, op: Operation) -> None:
    with contextlib.suppress(Error):
        with contextlib.suppress(OSError):
            while (block := await reader.read(wire.CHUNK)) and await op.write(memoryview(block)):
                pass
        await op.write(memoryview(b""), close=True)


class Forward(Blocking[AsyncForward]):
    host = Forwarded[str]()
    port = Forwarded[int]()
    address = Forwarded[tuple[str, int]]()
    url = Forwarded[str]()
    close = blocking(AsyncForward.close)

    def __str__(self) -> str:
        return str(self.aio)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.aio)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
