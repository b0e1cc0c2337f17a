"""Tars on their way from and to clients, a message at a time. Any request may be sent again."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Any, TypeVar

from dsec_imagefs import contents
from dsec_imagefs.fetcher import Fetcher
from dsec_imagefs.library import Library
from dsec_schemas import wire
from dsec_schemas.errors import InfrastructureError, InvalidRequest, NotFound, QuotaExceeded
from dsec_schemas.images import BeginUpload, Converted, LayerInfo, Progress

PATIENCE = 2
"""Seconds after which a request for long work is answered with "not yet"."""
_IDLE = 120
_MAX_OPEN = 1024
"""For each project."""


class Session:
    """Work of several requests. It ends when its client has been silent for two minutes."""

    def __init__(self) -> None:
        self.seen = time.monotonic()

    @property
    def busy(self) -> bool:
        return True

    def close(self) -> None:
        pass


S = TypeVar("S", bound=Session)


class Sessions:
    def __init__(self) -> None:
        self._open: dict[str, dict[str, Session]] = {}

    def has(self, project: str, name: str) -> bool:
        return name in self._open.get(project, ())

    def require_room(self, project: str) -> None:
        sessions = self._open.get(project, {})
        if len(sessions) >= _MAX_OPEN and sum(session.busy for session in sessions.values()) >= _MAX_OPEN:
            raise QuotaExceeded(f"the project has {_MAX_OPEN} image transfers open on this node")

    def add(self, project: str, name: str, session: Session) -> None:
        self._open.setdefault(project, {})[name] = session

    def get(self, project: str, name: str, kind: type[S]) -> S:
        session = self._open.get(project, {}).get(name)
        if not isinstance(session, kind):
            raise NotFound("the transfer was lost: imagefs restarted, or it was idle too long")
        session.seen = time.monotonic()
        return session

    def close(self, project: str, name: str) -> None:
        if session := self._open.get(project, {}).pop(name, None):
            session.close()

    async def expire(self) -> None:
        while True:
            await asyncio.sleep(_IDLE / 8)
            for project, sessions in self._open.items():
                for name in [name for name, session in sessions.items() if session.seen < time.monotonic() - _IDLE]:
                    self.close(project, name)


class Upload(Session):
    def __init__(self, library: Library, project: str, request: BeginUpload) -> None:
        super().__init__()
        self._pieces: asyncio.Queue[bytes] = asyncio.Queue(2)
        self._received = 0
        self._ended = False
        self._writing = asyncio.Lock()
        self._started = asyncio.get_running_loop().create_future()
        self._layer: asyncio.Task[LayerInfo] = asyncio.create_task(
            library.convert(project, request.holder, self._tar(), request.conversion)
        )

    @property
    def busy(self) -> bool:
        return not self._layer.done()

    def close(self) -> None:
        self._layer.cancel()

    async def begin(self) -> Progress:
        await self._either(self._started, PATIENCE)
        return Progress(done=self._started.done())

    async def write(self, offset: int, data: bytes) -> None:
        async with self._writing:
            if offset > self._received or (self._ended and offset == self._received):
                raise InvalidRequest(f"the upload is at byte {self._received}, and cannot take byte {offset}")
            if data := data[self._received - offset :]:
                await self._put(data)
                self._received += len(data)

    async def finish(self) -> Converted:
        async with self._writing:
            if not self._ended:
                await self._put(b"")
                self._ended = True
        await self._either(self._layer, PATIENCE)
        return Converted(layer=self._layer.result() if self._layer.done() else None)

    async def _tar(self) -> AsyncIterator[bytes]:
        self._started.set_result(None)
        while piece := await self._pieces.get():
            yield piece

    async def _put(self, data: bytes) -> None:
        putting = asyncio.create_task(self._pieces.put(data))
        try:
            await self._either(putting, None)
        finally:
            putting.cancel()

    async def _either(self, awaited: asyncio.Future[Any], timeout: float | None) -> None:
        """Wait for `awaited`, or raise what ended the conversion."""
        await asyncio.wait([awaited, self._layer], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        if self._layer.cancelled():
            raise InfrastructureError("the upload was given up")
        if self._layer.done():
            self._layer.result()


class Download(Session):
    def __init__(self, fetcher: Fetcher, layer: str) -> None:
        super().__init__()
        self._pieces = contents.as_tar(fetcher, layer)
        self._buffer = bytearray()
        self._offset = 0
        self._ended = False
        self._failure: Exception | None = None
        self._reading = asyncio.Lock()

    @property
    def busy(self) -> bool:
        return not self._ended

    async def read(self, offset: int) -> tuple[Progress, bytes]:
        async with self._reading:
            if not self._offset <= offset <= self._offset + len(self._buffer):
                raise InvalidRequest(f"the download is at byte {self._offset}, and cannot give byte {offset}")
            del self._buffer[: offset - self._offset]
            self._offset = offset
            try:
                while len(self._buffer) < wire.CHUNK and not self._ended:
                    self._buffer += await anext(self._pieces)
            except StopAsyncIteration:
                self._ended = True
            except Exception as error:  # kept, or a resent request would take the broken stream for a whole one
                self._failure = error
            if self._failure:
                raise self._failure
            done = self._ended and len(self._buffer) <= wire.CHUNK
            return Progress(done=done), bytes(self._buffer[: wire.CHUNK])
