"""A watch on a directory. The sandbox holds the changes until they are asked for."""

import asyncio
import contextlib
from typing import NamedTuple, Self

from dsec.blocking import Blocking, Forwarded, blocking, wait
from dsec.channel import Channel
from dsec.file_details import Details, described
from dsec.operation import Operation
from dsec_schemas import details, wire
from dsec_schemas.errors import NotFound, Wrecked
from dsec_schemas.operations import FileCall, Processes, Release, Request, Start


class FileEvent(NamedTuple):
    kind: str
    """"create", "write", "chmod", "remove", or "rename" for an old name. The new name gets "create"."""
    name: str
    """Relative to the watched directory."""
    details: Details | None
    """If the file was still there."""


class AsyncWatch:
    def __init__(self, op: Operation) -> None:
        self._op, self.id = op, op.id
        self._received = bytearray()
        self._early: list[FileEvent] = []
        self._asking = asyncio.Lock()

    async def changes(self, *, wait: bool = False) -> list[FileEvent]:
        """Those since the last call. With `wait`, at least one."""
        async with self._asking:
            found, self._early = self._early, []
            await self._op.write(memoryview(details.SOON if wait and not found else details.NOW))
            return found + [FileEvent(*record) for record in described(await self._batch())]

    async def _batch(self) -> bytes:
        buffer, start = self._received, details.LENGTH.size
        while len(buffer) < start or len(buffer) < (end := start + details.LENGTH.unpack_from(buffer)[0]):
            if self._op.exit:
                raise NotFound("the watch has ended")
            if len(buffer) > 2 * details.MAX_UNREAD:
                raise Wrecked("the watch's answer is too long")
            buffer += (await self._op.read(follow=True))[0]
        batch = bytes(buffer[start:end])
        del buffer[:end]
        return batch

    async def close(self) -> None:
        with contextlib.suppress(NotFound):
            await self._op.channel.ask("release", Release(ops=[self.id]), wire.Empty)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


async def start_watch(channel: Channel, call: FileCall) -> AsyncWatch:
    request = Start(op=await channel.connection.operation_id(), action=call)
    with contextlib.ExitStack() as unless_started:
        op = unless_started.enter_context(Operation(channel, request.op, request))
        await op.start(more_input=True, detach=True)
        watch = AsyncWatch(op)
        watch._early = await watch.changes()  # its first answer shows that it is watching
        unless_started.pop_all()
    return watch


async def find_watch(channel: Channel, watch_id: str) -> AsyncWatch:
    for item in (await channel.ask("processes", Request(), Processes))[0].items:
        if item.op == watch_id and item.action.kind == "watch":
            op = Operation(channel, watch_id)
            op.offsets = item.printed
            return AsyncWatch(op)
    raise NotFound(f"the sandbox has no watch {watch_id[:60]!r}: it was closed, or had too many unread changes")


class Watch(Blocking[AsyncWatch]):
    id = Forwarded[str]()
    changes = blocking(AsyncWatch.changes)
    close = blocking(AsyncWatch.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        wait(self.aio.close())
