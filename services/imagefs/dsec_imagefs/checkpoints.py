"""Checkpoints of the catalog, which lie in its own stream, among the events that follow them.

A checkpoint is a run of parts and then a *seal*, which is written once the parts have been read back, and lists them.
Nothing is ever replaced, and the only deletion is a cut of the stream at a sealed checkpoint's position. So nodes need
not take turns, the stream is never empty, and what a killed node left unsealed goes with a later cut.
"""

import asyncio
import hashlib
import io
import logging
import time
from collections.abc import AsyncIterator, Iterator

import zstandard
from nats.js import JetStreamContext
from nats.js.errors import NotFoundError

from dsec_common.event_log import next_message
from dsec_imagefs.catalog import Catalog
from dsec_imagefs.tables import Slice, Tables
from dsec_schemas import stored, wire
from dsec_schemas.errors import InfrastructureError
from dsec_schemas.subjects import SYSTEM

log = logging.getLogger(__name__)

STREAM = "dsec-images"
PART, SEAL = f"dsec.{SYSTEM}.catalog.part", f"dsec.{SYSTEM}.catalog.seal"
PART_SIZE = 64 * 1024
"""Small, since a reader of the log asks for hundreds of messages at once."""
_DAMAGE = (NotFoundError, zstandard.ZstdError, ValueError, LookupError)


class Seal(wire.Message):
    position: int
    """The last sequence number that the checkpoint covers."""
    unread: int
    at: float
    parts: list[int]
    """Their sequence numbers. End to end, they are one zstd frame with a `Slice` on each line."""
    sha256: str


read_seal = stored.Reader[Seal]("a checkpoint of the image catalog", Seal)
_read_slice = stored.Reader[Slice]("a checkpoint of the image catalog", Slice)


def _compressed(tables: Tables) -> Iterator[bytes]:
    compressor = zstandard.ZstdCompressor().compressobj()
    for one in tables.slices():
        yield compressor.compress(one.model_dump_json().encode() + b"\n")
    yield compressor.flush()


class Checkpoints:
    def __init__(self, stream: JetStreamContext) -> None:
        self._stream = stream
        self.parts: set[int] = set()
        """Those that the last `load` knew of. A replay need not fetch them, nor stop at one that is lost."""

    async def seals(self) -> list[Seal]:
        """The furthest first, which is not the last in the stream if a node stalled before it sealed."""
        try:  # this is one look-up, where finding that there is no next one is a walk through the log
            last = (await self._stream.get_last_msg(STREAM, SEAL)).seq or 0
        except NotFoundError:
            return []
        found, first = [], 1
        while first <= last and (message := await next_message(self._stream, STREAM, SEAL, first)):
            assert message.seq
            first = message.seq + 1
            try:
                found.append(read_seal(message.data or b""))
            except ValueError as error:
                log.error("skipping the checkpoint that message %d seals: %s", message.seq, error)
        return sorted(found, key=lambda seal: -seal.position)

    async def load(self, first: int) -> Catalog:
        """The furthest whole state from which a log that begins at `first` goes on."""
        seals = await self.seals()
        self.parts = {number for seal in seals for number in seal.parts}
        for seal in seals:
            if seal.position + 1 >= first:
                try:
                    catalog = Catalog(seal.position, seal.unread)
                    async for one in self._slices(seal):
                        one.restore(catalog)
                    return catalog
                except _DAMAGE as error:
                    log.error("skipping the checkpoint at %d, which cannot be read: %r", seal.position, error)
        if first > 1:
            raise InfrastructureError(
                f"the image catalog begins at event {first}, and no whole checkpoint covers those before; "
                "restore nats/ and the store from a backup"
            )
        return Catalog()

    async def save(self, tables: Tables) -> Seal:
        parts, digest, rest = [], hashlib.sha256(), b""

        async def put(part: bytes) -> None:
            digest.update(part)
            parts.append((await self._stream.publish(PART, part)).seq)

        for piece in _compressed(tables):
            rest += piece
            while len(rest) > PART_SIZE:
                await put(rest[:PART_SIZE])
                rest = rest[PART_SIZE:]
            await asyncio.sleep(0)
        await put(rest)
        seal = Seal(
            position=tables.sequence, unread=tables.unread, at=time.time(), parts=parts, sha256=digest.hexdigest()
        )
        try:
            await self._verify(seal, tables)
        except _DAMAGE as error:
            raise InfrastructureError(f"a new checkpoint of the image catalog is not whole: {error!r}") from None
        await self._stream.publish(SEAL, wire.encode(seal))
        return seal

    async def trim(self, saved: Seal, margin: float) -> None:
        """Cut at an earlier checkpoint that is `margin` seconds older, which stays to fall back on."""
        first = (await self._stream.stream_info(STREAM)).state.first_seq
        for seal in await self.seals():
            if max(1, first) <= seal.position < saved.position and seal.at + margin <= saved.at:
                await self._stream.purge_stream(STREAM, seq=seal.position + 1)
                return

    async def _verify(self, seal: Seal, tables: Tables) -> None:
        if seal.parts[0] <= seal.position:
            raise ValueError("the stream has lost events that this node has seen")
        expected, catalog = tables.slices(), Catalog()
        async for one in self._slices(seal):
            if one != next(expected, None):
                raise ValueError("it reads back as something else")
            one.restore(catalog)
        if next(expected, None):
            raise ValueError("it ends early")

    async def _slices(self, seal: Seal) -> AsyncIterator[Slice]:
        data, digest = io.BytesIO(), hashlib.sha256()
        for number in seal.parts:
            data.write(part := (await self._stream.get_msg(STREAM, number)).data or b"")
            digest.update(part)
        if digest.hexdigest() != seal.sha256:
            raise ValueError("its parts do not have the sealed SHA-256")
        data.seek(0)
        with zstandard.open(data, "rt", encoding="utf-8", newline="\n") as lines:
            for line in lines:
                yield _read_slice(line.encode())
                await asyncio.sleep(0)
