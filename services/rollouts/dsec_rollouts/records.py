"""The stream `DSEC_ROLLOUTS`: the latest state of each rollout, and each job's trainer."""

import contextlib
import logging
import math
from collections.abc import AsyncIterator
from typing import TypeVar

import nats.errors
import tenacity
from nats.aio.client import Client
from nats.js.api import RawStreamMsg, StreamConfig
from nats.js.errors import NotFoundError

from dsec_common.declaring import declare
from dsec_common.event_log import store
from dsec_common.settings import Settings
from dsec_schemas import stored, subjects, wire
from dsec_schemas.rollouts import Rollout, Trainer
from dsec_schemas.trajectories import RETENTION

log = logging.getLogger(__name__)
T = TypeVar("T")
STREAM = "DSEC_ROLLOUTS"
read_rollout = stored.Reader[Rollout]("a rollout's record", Rollout)
read_trainer = stored.Reader[Trainer]("a trainer's record", Trainer)

_until_the_bus_is_back = tenacity.retry(
    retry=tenacity.retry_if_exception_type((nats.errors.Error, TimeoutError)), wait=tenacity.wait_fixed(0.2)
)


def _unless_damaged(read: stored.Reader[T], message: RawStreamMsg) -> T | None:
    try:
        return read(message.data or b"")
    except ValueError as error:
        log.error("skipping the record on %s, which cannot be read: %s", message.subject, error)
        return None


class Records:
    def __init__(self, bus: Client) -> None:
        self._bus, self._stream = bus, bus.jetstream(timeout=2)

    async def declare(self, settings: Settings) -> None:
        everything = [subjects.hosted("*", "*", "*")]
        config = StreamConfig(name=STREAM, subjects=everything, max_msgs_per_subject=1, max_age=RETENTION)
        await declare(self._bus, settings, config)

    async def open_rollouts(self) -> AsyncIterator[tuple[str, Rollout]]:
        """Those that are not acknowledged, each with its project."""
        subject, after = subjects.hosted("*", "open", "*"), 0
        with contextlib.suppress(NotFoundError):
            while True:
                message = await self._stream.get_msg(STREAM, after + 1, subject, next=True)
                assert message.seq and message.subject
                after = message.seq
                if rollout := _unless_damaged(read_rollout, message):
                    yield subjects.project_of(message.subject), rollout

    @_until_the_bus_is_back
    async def _last(self, project: str, kind: str, name: str) -> RawStreamMsg | None:
        try:
            return await self._stream.get_last_msg(STREAM, subjects.hosted(project, kind, name))
        except NotFoundError:
            return None

    async def _put(self, project: str, kind: str, name: str, record: wire.Message) -> None:
        await store(self._bus, subjects.hosted(project, kind, name), wire.encode(record), math.inf)

    async def knows(self, project: str, rollout_id: str) -> bool:
        return bool(await self._last(project, "open", rollout_id)) or await self.is_done(project, rollout_id)

    async def is_done(self, project: str, rollout_id: str) -> bool:
        return bool(await self._last(project, "done", rollout_id))

    async def save(self, project: str, rollout: Rollout) -> None:
        await self._put(project, "open", rollout.id, rollout)

    @_until_the_bus_is_back
    async def close(self, project: str, rollout_id: str) -> None:
        """What is left says only that it must not be started again, and is not read at a restart."""
        await self._put(project, "done", rollout_id, wire.Empty())
        if (message := await self._last(project, "open", rollout_id)) and message.seq:
            await self._stream.delete_msg(STREAM, message.seq)

    async def trainer(self, project: str, job: str) -> str | None:
        message = await self._last(project, "trainer", job)
        return found.trainer if message and (found := _unless_damaged(read_trainer, message)) else None

    async def attach(self, project: str, trainer: Trainer) -> None:
        await self._put(project, "trainer", trainer.job, trainer)
