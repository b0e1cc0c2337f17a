"""For a service of which one replica works at a time. The others stand by, and one takes over when it is silent.

A stream holds the name of the one that works. A replica takes over by replacing exactly the entry that it saw.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable

import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js import api, errors

from dsec_common import bus
from dsec_common.declaring import declare
from dsec_common.service import background, name
from dsec_common.settings import Settings
from dsec_schemas import subjects, wire
from dsec_schemas.errors import InvalidRequest
from dsec_schemas.fields import new_id

log = logging.getLogger(__name__)
STREAM = "DSEC_LEADERS"
PAUSE, TIMEOUT, MISSES = 0.25, 1.0, 5
"""A dead replica is replaced after `MISSES` pauses, and a stalled one after as many timeouts more."""


class Leader(wire.Message):
    replica: str


async def _here(_: Msg) -> wire.Empty:
    return wire.Empty()


class Seat:
    def __init__(self, client: Client) -> None:
        self._bus, self._stream, self._subject = client, client.jetstream(timeout=2), subjects.leader(name())
        self.id = new_id()

    async def _holder(self) -> tuple[str | None, int]:
        try:
            entry = await self._stream.get_last_msg(STREAM, self._subject)
        except errors.NotFoundError:
            return None, 0
        try:
            return wire.decode(Leader, entry.data or b"").replica, entry.seq or 0
        except InvalidRequest:  # it names nobody, so a replica replaces it
            return None, entry.seq or 0

    async def _answers(self, replica: str) -> bool:
        for _ in range(MISSES):
            with contextlib.suppress(bus.Unanswered):
                return bool(await bus.send(self._bus, subjects.replica(replica), b"", TIMEOUT))
            await asyncio.sleep(PAUSE)
        return False

    async def take(self, standing_by: Callable[[], None]) -> None:
        while True:
            with contextlib.suppress(nats.errors.Error, TimeoutError):  # another was quicker, or the bus is away
                holder, sequence = await self._holder()
                if holder == self.id:
                    return
                if not holder or not await self._answers(holder):
                    seen = {api.Header.EXPECTED_LAST_SUBJECT_SEQUENCE.value: str(sequence)}
                    await self._stream.publish(self._subject, wire.encode(Leader(replica=self.id)), headers=seen)
                    continue
                standing_by()
            await asyncio.sleep(PAUSE)

    async def hold(self) -> None:
        while True:
            await asyncio.sleep(PAUSE)
            with contextlib.suppress(nats.errors.Error, TimeoutError):
                if (await self._holder())[0] not in (self.id, None):
                    raise RuntimeError("another replica has taken over")


async def await_turn(settings: Settings, standing_by: Callable[[], None]) -> None:
    """Returns once this process is the one to work. It is ended if another later takes over."""
    if not settings.replicated:
        return
    client = await bus.connect(settings)
    config = api.StreamConfig(name=STREAM, subjects=[subjects.leader("*")], max_msgs_per_subject=1)
    await declare(client, settings, config)
    seat = Seat(client)
    await bus.serve(client, subjects.replica(seat.id), _here)
    await seat.take(standing_by)
    log.info("this replica now does the work")
    background(seat.hold(), vital=True)
