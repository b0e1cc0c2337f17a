"""Where checkpoints are kept: their parts in one stream, compressed, and each shard's index in another."""

from collections.abc import AsyncIterator

import zstandard
from nats.js import JetStreamContext
from nats.js.api import Header
from nats.js.errors import NotFoundError

from dsec_common.event_log import next_message
from dsec_schemas import stored, streams, subjects, wire
from dsec_schemas.checkpoints import Checkpoint, Index, Part
from dsec_schemas.errors import InfrastructureError
from dsec_schemas.state import State

_read_part = stored.Reader[Part]("a checkpoint", Part)
_read_index = stored.Reader[Index]("an index of checkpoints", Index)


def pack(part: Part) -> bytes:
    return zstandard.ZstdCompressor(write_checksum=True).compress(part.model_dump_json(exclude_none=True).encode())


def unpack(data: bytes) -> Part:
    try:
        return _read_part(zstandard.decompress(data))
    except (zstandard.ZstdError, ValueError) as error:
        raise InfrastructureError(f"a checkpoint is damaged: {error}") from None


class Shelf:
    def __init__(self, stream: JetStreamContext) -> None:
        self._stream = stream

    async def index(self, shard: int) -> tuple[list[Checkpoint], int]:
        """With its revision."""
        try:
            entry = await self._stream.get_last_msg(streams.CHECKPOINT_INDEX, subjects.checkpoint_index(shard))
        except NotFoundError:
            return [], 0
        try:
            return _read_index(entry.data or b"").checkpoints, entry.seq or 0
        except ValueError as error:
            raise InfrastructureError(f"the index of the checkpoints of shard {shard} is damaged: {error}") from None

    async def put(self, shard: int, name: str, part: Part) -> None:
        await self._stream.publish(subjects.checkpoint(part.project, shard, name), pack(part))

    async def commit(self, shard: int, checkpoints: list[Checkpoint], revision: int) -> None:
        """Replace the index, unless another replica has since `revision`, and delete what it does not list."""
        listed = await self._stream.stream_info(streams.CHECKPOINTS, subjects.checkpoint("*", shard, "*"))
        headers = {Header.EXPECTED_LAST_SUBJECT_SEQUENCE.value: str(revision)}
        index = wire.encode(Index(checkpoints=checkpoints))
        await self._stream.publish(subjects.checkpoint_index(shard), index, headers=headers)
        names = {subject.rpartition(".")[2] for subject in listed.state.subjects or ()}
        for name in names - {checkpoint.id for checkpoint in checkpoints}:
            await self._stream.purge_stream(streams.CHECKPOINTS, subject=subjects.checkpoint("*", shard, name))

    async def parts(self, project: str, shard: int, name: str, first: int = 1) -> AsyncIterator[tuple[int, Part]]:
        """Each after its sequence number."""
        subject = subjects.checkpoint(project, shard, name)
        while message := await next_message(self._stream, streams.CHECKPOINTS, subject, first):
            assert message.seq
            yield message.seq, unpack(message.data or b"")
            first = message.seq + 1

    async def restore(self, shard: int, state: State) -> int:
        """From the newest checkpoint. Returns the position after which the log is to be applied."""
        (checkpoints, _), position = await self.index(shard), 0
        if checkpoints:
            newest, found = checkpoints[-1], 0
            async for _, part in self.parts("*", shard, newest.id):
                part.restore(state)
                found += 1
            if found != newest.parts:
                raise InfrastructureError(f"the checkpoint of shard {shard} has {found} of its {newest.parts} parts")
            state.epochs[shard], position = newest.epoch, newest.position
        if (await self._stream.stream_info(streams.EVENTS)).state.first_seq > position + 1:
            raise InfrastructureError(f"the event log has been trimmed past the checkpoint of shard {shard}")
        return position
