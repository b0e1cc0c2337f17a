"""The client's side of a sandbox's operations: see `dsec_schemas.operations`."""

import asyncio
from typing import TypeVar

from dsec.connection import Connection
from dsec.result import Result
from dsec_schemas import subjects, wire
from dsec_schemas.errors import InvalidRequest, NotFound, SandboxLost
from dsec_schemas.operations import (
    Action,
    Command,
    Control,
    Exit,
    Progress,
    Read,
    Release,
    Start,
    Write,
    Written,
)
from dsec_schemas.sandboxes import LONG_POLL, Get, Info

M = TypeVar("M", bound=wire.Model)
Data = str | bytes | bytearray | memoryview


def as_bytes(data: Data) -> memoryview:
    try:
        return memoryview(data.encode() if isinstance(data, str) else data).cast("B")
    except (TypeError, UnicodeError) as error:
        raise InvalidRequest(f"data must be bytes or valid text: {error}") from None


class Channel:
    """Requests to the keeper of one sandbox."""

    def __init__(self, connection: Connection, sandbox_id: str) -> None:
        self.connection, self.sandbox_id = connection, sandbox_id
        self.settled: list[str] = []

    async def info(self) -> Info:
        return await self.connection.lifecycle("get", Get(id=self.sandbox_id), Info)

    async def require_alive(self) -> Info:
        info = await self.info()
        if info.ending == "lost":
            raise SandboxLost(info.detail)
        if info.ending:
            raise NotFound(f"sandbox {info.id} has ended ({info.detail or info.ending})")
        return info

    async def ask(
        self, verb: str, request: wire.Model, reply: type[M], data: bytes | memoryview = b""
    ) -> tuple[M, bytes]:
        subject = subjects.sandbox(self.connection.project, self.sandbox_id, verb)
        answer = await self.connection.send(subject, wire.encode(request, data), LONG_POLL + 2, self.require_alive)
        return wire.decode_reply(reply, answer)

    async def operation(self) -> "Operation":
        return Operation(self, await self.connection.operation_id())

    async def run(self, action: Action, stdin: Data | None = None) -> Result:
        """One operation, from its start to its whole result. If the caller gives up, it is ended."""
        data, op = as_bytes(b"" if stdin is None else stdin), await self.operation()
        with op:
            if len(data) < 1 << 16 and not (data and isinstance(action, Command) and len(action.command) > 1 << 16):
                return await op.collect(await op.start(action, data))
            await op.start(action, more_input=True, detach=True)
            feeding = asyncio.ensure_future(op.write(data, close=True))
            try:
                return await op.collect()
            finally:
                if not feeding.cancel():
                    feeding.exception()


class Operation:
    def __init__(self, channel: Channel, op_id: str) -> None:
        self.channel, self.id = channel, op_id
        self.offsets = (0, 0)
        self.truncated = False
        self.exit: Exit | None = None
        self._writing = asyncio.Lock()

    def release(self) -> None:
        """Let the keeper drop the operation, and end it if need be."""
        if self.exit and sum(self.offsets) < 1 << 16:
            self.channel.settled.append(self.id)  # rides on the next request
        else:
            self.channel.connection.later(self.channel.ask("release", Release(ops=[self.id]), wire.Empty))

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.release()

    async def start(
        self,
        action: Action,
        data: bytes | memoryview = b"",
        *,
        more_input: bool = False,
        detach: bool = False,
    ) -> tuple[bytes, bytes]:
        settled, self.channel.settled = self.channel.settled[:256], self.channel.settled[256:]
        request = Start(op=self.id, action=action, more_input=more_input, detach=detach, settled=settled)
        return self._take(*await self.channel.ask("start", request, Progress, data))

    async def read(self, follow: bool) -> tuple[bytes, bytes]:
        return self._take(
            *await self.channel.ask("read", Read(op=self.id, offsets=self.offsets, follow=follow), Progress)
        )

    def _take(self, progress: Progress, data: bytes) -> tuple[bytes, bytes]:
        stdout, stderr = data[: progress.stdout_size], data[progress.stdout_size :]
        self.truncated |= progress.starts != self.offsets
        self.offsets = (progress.starts[0] + len(stdout), progress.starts[1] + len(stderr))
        self.exit = progress.exit
        return stdout, stderr

    async def collect(self, first: tuple[bytes, bytes] = (b"", b"")) -> Result:
        parts = [first]
        while not self.exit:
            parts.append(await self.read(follow=False))
        stdout, stderr = map(b"".join, zip(*parts, strict=True))
        end = self.exit
        return Result(end.status, end.code, stdout, stderr, self.truncated, end.duration, end.queued, end.fresh_shell)

    async def write(self, data: memoryview, close: bool = False) -> bool:
        """False if nothing reads the input any more."""
        async with self._writing:
            for first in range(0, max(1, len(data)), wire.CHUNK):
                last = first + wire.CHUNK >= len(data)
                request = Write(op=self.id, id=await self.channel.connection.operation_id(), close=close and last)
                state = "full"
                while state == "full":
                    state = (await self.channel.ask("write", request, Written, data[first : first + wire.CHUNK]))[
                        0
                    ].state
                if state == "closed":
                    return False
        return True

    async def control(self, **fields: object) -> None:
        request = wire.build(Control, op=self.id, id=await self.channel.connection.operation_id(), **fields)
        await self.channel.ask("control", request, wire.Empty)
