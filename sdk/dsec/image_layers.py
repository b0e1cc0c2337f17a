"""Single layers, and images made of them: what `images.add` and every other importer are built on."""

import asyncio
import concurrent.futures
import contextlib
import hashlib
import threading
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Generator, Sequence
from typing import TypeVar

from dsec.connection import Connection
from dsec_schemas import images, subjects, wire
from dsec_schemas.errors import InfrastructureError, NotFound
from dsec_schemas.fields import new_id
from dsec_schemas.images import Conversion, ImageConfig, ImageInfo, LayerInfo, Progress, Transfer

M = TypeVar("M", bound=wire.Model)
T = TypeVar("T")

_ATTEMPTS = 3
_EMPTY_TAR = bytes(1024)


class TransferLost(InfrastructureError):
    """The node restarted, or gave up an idle transfer. Start it again."""


class Job:
    """Requests that belong together, and so go to one node."""

    def __init__(self, connection: Connection, node: str) -> None:
        self._connection, self._node = connection, node
        self.id = new_id()

    async def ask(self, verb: str, request: wire.Model, reply: type[M], data: bytes = b"") -> tuple[M, bytes]:
        subject = subjects.images(self._connection.project, f"{self._node}.{verb}")
        try:
            return await self._connection.ask(subject, request, reply, data)
        except NotFound as error:
            if isinstance(request, Transfer):
                raise TransferLost(str(error)) from None
            raise


class Layers:
    """A `holder` is any new id, used for one whole import: it keeps gc from the layers until `put`."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def ask(self, verb: str, request: wire.Model, reply: type[M]) -> M:
        return (await self._connection.ask(subjects.images(self._connection.project, verb), request, reply))[0]

    @contextlib.asynccontextmanager
    async def job(self) -> AsyncIterator[Job]:
        job = Job(self._connection, (await self.ask("worker", wire.Empty(), images.Worker)).node)
        try:
            yield job
        finally:
            self._connection.later(job.ask("abort", Transfer(id=job.id), wire.Empty))

    async def find(self, holder: str, source: str) -> LayerInfo | None:
        """The layer that was made of the tar with the digest `source`, if there is one."""
        return (
            await self.ask("find", wire.build(images.FindLayer, holder=holder, source=source), images.Converted)
        ).layer

    async def upload(self, holder: str, tar: AsyncIterable[bytes], conversion: Conversion) -> LayerInfo:
        async with self.job() as job:
            begin = images.BeginUpload(id=job.id, holder=holder, conversion=conversion)
            while not (await job.ask("begin", begin, Progress))[0].done:
                pass  # each request waits a while for room
            offset = 0
            async for piece in tar:
                for start in range(0, len(piece), wire.CHUNK):
                    part = piece[start : start + wire.CHUNK]
                    await job.ask("write", Transfer(id=job.id, offset=offset), wire.Empty, part)
                    offset += len(part)
            while not (layer := (await job.ask("finish", Transfer(id=job.id), images.Converted))[0].layer):
                pass
            return layer

    async def convert(
        self, holder: str, read: Callable[[], AsyncGenerator[bytes, None]], conversion: Conversion
    ) -> LayerInfo:
        """Like `upload`, for a tar that can be read again if the node restarts."""

        async def attempt() -> LayerInfo:
            async with contextlib.aclosing(read()) as tar:
                return await self.upload(holder, tar, conversion)

        for _ in range(_ATTEMPTS - 1):
            with contextlib.suppress(TransferLost):
                return await attempt()
        return await attempt()

    async def empty(self, holder: str) -> str:
        """The layer of an image that has no files."""

        async def tar() -> AsyncGenerator[bytes, None]:
            yield _EMPTY_TAR

        source = f"sha256:{hashlib.sha256(_EMPTY_TAR).hexdigest()}"
        return (await self.find(holder, source) or await self.convert(holder, tar, Conversion(source=source))).digest

    async def download(self, layer: str) -> AsyncGenerator[bytes, None]:
        """The layer as an uncompressed OCI tar, with whiteouts."""
        async with self.job() as job:
            await job.ask("export", wire.build(images.BeginDownload, id=job.id, layer=layer), wire.Empty)
            offset, done = 0, False
            while not done:
                progress, data = await job.ask("read", Transfer(id=job.id, offset=offset), Progress)
                offset, done = offset + len(data), progress.done
                yield data

    async def put(self, holder: str, name: str, layers: Sequence[str], config: ImageConfig) -> ImageInfo:
        """Tag the image made of these layers, lowest first."""
        request = wire.build(images.PutImage, holder=holder, name=name, layers=list(layers), config=config)
        return await self.ask("put", request, ImageInfo)


def check_name(name: str) -> None:
    """So that a bad name fails before the work."""
    wire.build(images.PutImage, holder="none", name=name, layers=["0" * 64])


def in_thread(call: Callable[[], T]) -> asyncio.Future[T]:
    """For calls that may wait on a network. Unlike a pool's thread, this one never holds up the program's exit."""

    def run() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(call())
            except BaseException as error:
                outcome.set_exception(error)

    outcome = concurrent.futures.Future[T]()
    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(outcome)


async def read_ahead(pieces: Generator[bytes, None, None]) -> AsyncGenerator[bytes, None]:
    """Run a blocking generator in a thread, one piece ahead of its consumer."""

    def close(last: asyncio.Future[bytes | None]) -> None:
        last.exception()
        pieces.close()

    coming = in_thread(lambda: next(pieces, None))
    try:
        while (piece := await asyncio.shield(coming)) is not None:
            coming = in_thread(lambda: next(pieces, None))
            yield piece
    finally:
        coming.add_done_callback(close)
