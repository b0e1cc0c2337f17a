"""The client's side of one operation: see `dsec_schemas.operations`."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, Iterator
from typing import TYPE_CHECKING, Self

from dsec.connection import abandon
from dsec.result import Result
from dsec_schemas import wire
from dsec_schemas.errors import Error
from dsec_schemas.fields import new_id
from dsec_schemas.operations import Command, Control, Exit, Progress, Read, Release, Start, Write, Written

if TYPE_CHECKING:
    from dsec.channel import Channel

SMALL = 1 << 16


class Operation:
    """Leaving its `with` block releases it. In a rollout, an interruption leaves it for a replay to join."""

    def __init__(self, channel: "Channel", op_id: str, request: Start | None = None) -> None:
        self.channel, self.id, self._request = channel, op_id, request
        self.offsets = (0, 0)
        self.truncated = False
        self.exit: Exit | None = None
        self.pid: int | None = None
        self._waiting = False
        # A replay numbers its writes and signals as the first run did, so the keeper sees the repeats.
        self._writer = "key" if request and request.fingerprint else ""
        self._writes, self._controls = itertools.count(), itertools.count()
        self._writing, self._controlling = asyncio.Lock(), asyncio.Lock()

    def wait_anew(self) -> None:
        """The next read is a new request, so it resumes a paused sandbox."""
        self._waiting = False

    def from_the_start(self) -> "Operation":
        return Operation(self.channel, self.id)

    def release(self) -> None:
        """Let the keeper drop the operation, and end it if need be."""
        holds_state = self._request and self._request.action.kind in ("fork", "sieve")
        if self.exit and sum(self.offsets) < SMALL and not holds_state:
            self.channel.settled.append(self.id)  # rides on the next request
        else:
            self.channel.connection.later(self.channel.ask("release", Release(ops=[self.id]), wire.Empty))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if not (self._request and self._request.fingerprint) or kind is None or issubclass(kind, Error | GeneratorExit):
            self.release()

    async def start(
        self, data: bytes | memoryview = b"", *, more_input: bool = False, detach: bool = False
    ) -> tuple[bytes, bytes]:
        request, channel = self._request, self.channel
        assert request
        request.more_input, request.detach = more_input, detach
        request.settled, channel.settled = channel.settled[:256], channel.settled[256:]
        output = self._take(*await channel.ask("start", request, Progress, data))
        self._waiting = not detach
        return output

    async def read(self, follow: bool) -> tuple[bytes, bytes]:
        request = Read(op=self.id, offsets=self.offsets, follow=follow, still_waiting=self._waiting)
        self._waiting = True
        return self._take(*await self.channel.ask("read", request, Progress))

    def _take(self, progress: Progress, data: bytes) -> tuple[bytes, bytes]:
        stdout, stderr = data[: progress.stdout_size], data[progress.stdout_size :]
        self.truncated |= progress.starts != self.offsets
        self.offsets = (progress.starts[0] + len(stdout), progress.starts[1] + len(stderr))
        self.exit, self.pid = progress.exit, progress.pid or self.pid
        return stdout, stderr

    async def collect(self, first: tuple[bytes, bytes] = (b"", b"")) -> Result:
        parts = [first]
        while not self.exit:
            parts.append(await self.read(follow=False))
        stdout, stderr = map(b"".join, zip(*parts, strict=True))
        end = self.exit
        return Result(end.status, end.code, stdout, stderr, self.truncated, end.duration, end.queued, end.fresh_shell)

    async def run(self, data: memoryview) -> Result:
        """From its start to its whole result."""
        assert self._request
        action = self._request.action
        if len(data) < SMALL and not (data and isinstance(action, Command) and len(action.command) > SMALL):
            return await self.collect(await self.start(data))
        await self.start(more_input=True, detach=True)
        feeding = asyncio.ensure_future(self.write(data, close=True))
        try:
            return await self.collect()
        finally:
            abandon(feeding)

    async def blocks(self) -> AsyncGenerator[bytes, None]:
        """Start it, and give its output. Each block is asked for before the one before it is handed over."""
        block, _ = await self.start()
        while not self.exit:
            following = asyncio.ensure_future(self.read(follow=False))
            try:
                yield block
                block, _ = await following
            finally:
                abandon(following)
        yield block

    def _number(self, kind: str, numbers: Iterator[int]) -> str:
        self._writer = self._writer or new_id()
        return f"{kind}{self._writer}-{next(numbers)}"

    async def write(self, data: memoryview, close: bool = False) -> bool:
        """False if nothing reads the input any more."""
        async with self._writing:
            for first in range(0, max(1, len(data)), wire.CHUNK):
                last = first + wire.CHUNK >= len(data)
                request = Write(op=self.id, id=self._number("w", self._writes), close=close and last)
                state = "full"
                while state == "full":
                    reply, _ = await self.channel.ask("write", request, Written, data[first : first + wire.CHUNK])
                    state = reply.state
                if state == "closed":
                    return False
        return True

    async def control(self, **fields: object) -> None:
        async with self._controlling:
            request = wire.build(Control, op=self.id, id=self._number("c", self._controls), **fields)
            await self.channel.ask("control", request, wire.Empty)
