"""A sandbox's files. Paths are resolved inside it, from its working directory or `~`, with its user's rights."""

import asyncio
import builtins
import contextlib
import hashlib
import io
import os
import posixpath
import stat
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal

from dsec.blocking import Blocking, blocking, blocking_as, iterating, wait
from dsec.channel import Channel, Data
from dsec.file_details import Details, described
from dsec.opening import opening
from dsec.sources import local_errors
from dsec.watch import AsyncWatch, Watch, find_watch, start_watch
from dsec_schemas import errors, tree, wire
from dsec_schemas.fields import GIB
from dsec_schemas.operations import FileCall

Path = str | os.PathLike[str]
Progress = Callable[[int], object]
"""Told the number of bytes moved so far."""

MAX_READ, MAX_DOWNLOAD = 2 * GIB, 64 * GIB
"""Sandboxed code can make a sparse file of any size, so what comes back is capped unless the caller says more."""
MAX_DESCRIPTION = GIB // 16


@dataclass(frozen=True, slots=True)
class Entry:
    name: str
    type: Literal["file", "directory", "symlink", "other"]
    size: int
    mode: int
    """The permission bits."""
    uid: int
    gid: int
    mtime: float

    @property
    def is_dir(self) -> bool:
        return self.type == "directory"


_TYPES: dict[int, Literal["file", "directory", "symlink"]] = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "directory",
    stat.S_IFLNK: "symlink",
}


_UNREADABLE = "the sandbox's listing cannot be read"


def _entries(data: bytes) -> Iterator[Entry]:
    offset = 0
    while offset < len(data):
        if offset + tree.HEADER.size > len(data):
            raise errors.Wrecked(_UNREADABLE)
        mode, uid, gid, mtime, size, length = tree.HEADER.unpack_from(data, offset)
        offset += tree.HEADER.size + length
        name = data[offset - length : offset].decode(errors="replace")
        yield Entry(name, _TYPES.get(stat.S_IFMT(mode), "other"), size, stat.S_IMODE(mode), uid, gid, mtime / 1e9)


def _call(kind: str, path: Path, user: str | None, **fields: Any) -> FileCall:
    return wire.build(
        FileCall,
        kind=kind,
        path=path,
        user=user,
        **fields,
    )


def _digest(source: Path) -> bytes:
    digest = hashlib.sha256()
    with local_errors():
        for piece in tree.pack(os.fsencode(source), anonymous=True):
            digest.update(piece)
    return digest.digest()


class AsyncFiles:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    async def _blocks(self, call: FileCall, limit: int | None) -> AsyncGenerator[bytes, None]:
        size = 0
        with await self._channel.operation(call) as op:
            async with contextlib.aclosing(op.blocks()) as blocks:
                async for block in blocks:
                    if limit is not None and (size := size + len(block)) > limit:
                        raise errors.QuotaExceeded(
                            f"{call.path} is larger than {limit:,} bytes; pass a higher `max_size`"
                        )
                    yield block

    async def stream(self, path: Path, *, user: str | None = None) -> AsyncGenerator[bytes, None]:
        """A file of any size, in blocks."""
        async with contextlib.aclosing(self._blocks(_call("read", path, user), None)) as blocks:
            async for block in blocks:
                if block:
                    yield block

    async def read(self, path: Path, *, user: str | None = None, max_size: int = MAX_READ) -> bytes:
        content = io.BytesIO()
        async for block in self._blocks(_call("read", path, user), max_size):
            content.write(block)
        return content.getvalue()

    async def read_text(self, path: Path, *, user: str | None = None, max_size: int = MAX_READ) -> str:
        """As UTF-8; undecodable bytes are replaced."""
        return (await self.read(path, user=user, max_size=max_size)).decode(errors="replace")

    async def write(self, path: Path, data: Data, *, mode: int | None = None, user: str | None = None) -> None:
        """Makes the directories above it too. Text is written as UTF-8."""
        await self._channel.run(_call("write", path, user, mode=mode), data)

    async def write_from(self, path: Path, blocks: AsyncIterable[bytes], *, user: str | None = None) -> None:
        """Like `write`, for data of any size. A replay does not compare the data."""
        pending = bytearray()
        with contextlib.ExitStack() as stack:
            op = None
            async for block in blocks:
                pending += block
                if len(pending) >= wire.CHUNK:
                    if not op:
                        op = stack.enter_context(await self._channel.operation(_call("write", path, user)))
                        await op.start(more_input=True, detach=True)
                    whole = len(pending) - len(pending) % wire.CHUNK
                    ready, pending = memoryview(pending)[:whole], pending[whole:]
                    if not await op.write(ready):
                        break
            if op:
                await op.write(memoryview(pending), close=True)
                await op.collect()
            else:
                await self.write(path, pending, user=user)

    async def describe(self, path: Path, *, user: str | None = None) -> Details:
        """More than `stat` tells."""
        return (await self.walk(path, depth=0, user=user))[0]

    async def walk(self, path: Path = ".", *, depth: int = 1, user: str | None = None) -> builtins.list[Details]:
        """What a directory holds, `depth` levels down, each directory before its content. No link below is followed."""
        blocks = self._blocks(_call("describe", path, user, depth=depth), None)
        data = bytearray()
        async with contextlib.aclosing(blocks):
            async for block in blocks:
                data += block
                if len(data) > MAX_DESCRIPTION:
                    raise errors.QuotaExceeded(f"the listing passes {MAX_DESCRIPTION:,} bytes; ask for less depth")
        return [details for _, _, details in described(bytes(data)) if details]

    async def set_attributes(self, path: Path, values: Mapping[str, str | None], *, user: str | None = None) -> None:
        """Extended attributes, named without their `user.`. None removes one."""
        await self._channel.run(_call("set_attributes", path, user, attributes=values))

    @opening
    async def watch(self, path: Path, *, recursive: bool = False, user: str | None = None) -> AsyncWatch:
        """Note the changes in a directory from now on, until the watch is closed."""
        return await start_watch(self._channel, _call("watch", path, user, recursive=recursive))

    async def watching(self, watch_id: str) -> AsyncWatch:
        """Take over an open watch, from any client."""
        return await find_watch(self._channel, watch_id)

    async def list(self, path: Path = ".", *, user: str | None = None) -> builtins.list[Entry]:
        return [*_entries((await self._channel.run(_call("list", path, user))).stdout_bytes)]

    async def stat(self, path: Path, *, user: str | None = None) -> Entry:
        """Of a link itself, not of its target."""
        for entry in _entries((await self._channel.run(_call("stat", path, user))).stdout_bytes):
            return entry
        raise errors.Wrecked(_UNREADABLE)

    async def realpath(self, path: Path, *, user: str | None = None) -> str:
        """The absolute path, with every link followed. It need not exist."""
        return os.fsdecode((await self._channel.run(_call("realpath", path, user))).stdout_bytes)

    def packed(self, path: Path, *, user: str | None = None) -> AsyncGenerator[bytes, None]:
        """A file or a tree as the stream of `dsec_schemas.tree`, which has its owners too."""
        return self._blocks(_call("download", path, user), MAX_DOWNLOAD)

    async def exists(self, path: Path, *, user: str | None = None) -> bool:
        try:
            await self.stat(path, user=user)
        except errors.FileNotFound:
            return False
        return True

    async def mkdir(self, path: Path, *, mode: int | None = None, user: str | None = None) -> None:
        """Like `mkdir -p`."""
        await self._channel.run(_call("mkdir", path, user, mode=mode))

    async def rename(self, path: Path, to: Path, *, user: str | None = None) -> None:
        await self._channel.run(_call("rename", path, user, to=to))

    async def remove(self, path: Path, *, recursive: bool = False, user: str | None = None) -> None:
        await self._channel.run(_call("remove", path, user, recursive=recursive))

    async def upload(
        self, source: Path, target: Path, *, user: str | None = None, progress: Progress | None = None
    ) -> None:
        """Copy a local file or tree to `target`, with its modes, times and links.

        A tree merges into a directory that is there. A file aimed at a directory goes inside it.
        """
        call, pieces = _call("upload", target, user), tree.pack(os.fsencode(source))

        def gather() -> bytes:
            block, size = [], 0
            with local_errors():
                while size < wire.CHUNK - tree.BLOCK and (piece := next(pieces, None)):
                    block.append(piece)
                    size += len(piece)
                if size == tree.BLOCK and (piece := next(pieces, None)):
                    block.append(piece)
            return b"".join(block)

        block, sent = await asyncio.to_thread(gather), 0
        content = await asyncio.to_thread(_digest, source) if self._channel.replayable else b""
        with await self._channel.operation(call, content) as op:
            await op.start(more_input=True, detach=True)
            while block:
                sent += len(block)
                taken, block = await asyncio.gather(op.write(memoryview(block)), asyncio.to_thread(gather))
                if not taken:
                    break
                if progress:
                    progress(sent)
            await op.write(memoryview(b""), close=True)
            await op.collect()

    async def download(
        self,
        source: Path,
        target: Path,
        *,
        user: str | None = None,
        progress: Progress | None = None,
        max_size: int = MAX_DOWNLOAD,
    ) -> None:
        """The reverse of `upload`. Whatever the sandbox holds, nothing is written outside `target`."""
        call, loop = _call("download", source, user), asyncio.get_running_loop()
        blocks = self._blocks(call, max_size)
        buffer, received = io.BytesIO(), 0

        def read(size: int) -> bytes:
            nonlocal buffer, received
            data = buffer.read(size)
            while len(data) < size:
                if (block := asyncio.run_coroutine_threadsafe(following(), loop).result()) is None:
                    break
                buffer, received = io.BytesIO(block), received + len(block)
                data += buffer.read(size - len(data))
                if progress:
                    progress(received)
            return data

        async def following() -> bytes | None:
            return None if abandoned else await anext(blocks, None)

        def unpack() -> None:
            with local_errors():
                tree.unpack(read, os.fsencode(target), os.fsencode(posixpath.basename(call.path)))
            read(1)  # the end of the stream, or the error that took its place

        abandoned = False
        thread = ThreadPoolExecutor(1)  # of its own, since it waits for the keeper, which may wait for an upload
        try:
            await loop.run_in_executor(thread, unpack)
        finally:
            thread.shutdown(wait=False)
            abandoned = True


class Files(Blocking[AsyncFiles]):
    stream = iterating(bytes, AsyncFiles.stream)
    read = blocking(AsyncFiles.read)
    read_text = blocking(AsyncFiles.read_text)
    write = blocking(AsyncFiles.write)
    list = blocking(AsyncFiles.list)
    stat = blocking(AsyncFiles.stat)
    describe = blocking(AsyncFiles.describe)
    walk = blocking(AsyncFiles.walk)
    set_attributes = blocking(AsyncFiles.set_attributes)
    watch = blocking_as(Watch, AsyncFiles.watch)
    watching = blocking_as(Watch, AsyncFiles.watching)
    realpath = blocking(AsyncFiles.realpath)
    packed = iterating(bytes, AsyncFiles.packed)
    exists = blocking(AsyncFiles.exists)
    mkdir = blocking(AsyncFiles.mkdir)
    rename = blocking(AsyncFiles.rename)
    remove = blocking(AsyncFiles.remove)
    upload = blocking(AsyncFiles.upload)
    download = blocking(AsyncFiles.download)

    def write_from(self, path: Path, blocks: Iterable[bytes], *, user: str | None = None) -> None:
        """Like `write`, for data of any size. `blocks` is read in another thread."""

        async def pulled() -> AsyncGenerator[bytes, None]:
            source = iter(blocks)
            while (block := await asyncio.to_thread(next, source, None)) is not None:
                yield block

        wait(self.aio.write_from(path, pulled(), user=user))
