"""The current table of projects, for any service."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js import api

from dsec_common.bus import Away
from dsec_common.declaring import declare, until_the_bus_answers
from dsec_common.event_log import store
from dsec_common.service import background
from dsec_common.settings import Settings
from dsec_schemas import projects, subjects, wire
from dsec_schemas.errors import InfrastructureError

log = logging.getLogger(__name__)
STREAM = "DSEC_PROJECTS"
_CHANGED = f"dsec.{subjects.SYSTEM}.projects.changed"
_BUS_ERRORS = (nats.errors.Error, TimeoutError)
_BATCH = 256
_POLL = 3.0
"""Seconds. Only a change whose announcement was lost waits this long."""


class Projects:
    """Follows the stream of project events. `table` is always the same object."""

    def __init__(self, bus: Client) -> None:
        self._bus, self._js = bus, bus.jetstream(timeout=3)
        self._reading = asyncio.Lock()
        self.table = projects.Table()
        self.observers: list[Callable[[], object]] = []
        """Called after the table has changed."""

    async def open(self, settings: Settings) -> None:
        """Returns with the table up to date, and keeps it so."""
        self._announcements = await self._bus.subscribe(_CHANGED, cb=self._announced)
        self._seen = 0
        await declare(self._bus, settings, api.StreamConfig(name=STREAM, subjects=[subjects.PROJECT_EVENTS]))
        await until_the_bus_answers(self._read)()
        background(self._poll(), vital=True)

    async def current(self) -> projects.Table:
        """The table, with every change that has been announced. No round trip unless one is still unread."""
        if self._seen != self._announcements.delivered:
            await self.catch_up()
        return self.table

    async def catch_up(self) -> None:
        """Read all that the stream holds now."""
        async with self._reading:
            before, announced = self.table.sequence, self._announcements.delivered
            try:
                await self._read()
                self._seen = announced
            except _BUS_ERRORS as error:
                raise Away(f"cannot read the table of projects: {error!r}") from None
            finally:
                if self.table.sequence != before:
                    for observer in self.observers:
                        observer()

    async def append(self, event: projects.AnyEvent) -> None:
        """Store an event. Raises the fold's error if the fold rejects it."""
        sequence = await store(self._bus, subjects.PROJECT_EVENTS, wire.encode(event), patience=20)
        await self._bus.publish(_CHANGED)
        async with asyncio.timeout(20):
            while self.table.sequence < sequence:
                try:
                    await self.catch_up()
                except InfrastructureError:
                    await asyncio.sleep(0.2)
        if problem := self.table.outcomes.get(event.id):
            raise problem.exception()

    async def _read(self) -> None:
        last = (await self._js.stream_info(STREAM)).state.last_seq
        while (first := self.table.sequence + 1) <= last:
            numbers = range(first, min(first + _BATCH, last + 1))
            messages = await asyncio.gather(*(self._js.get_msg(STREAM, number) for number in numbers))
            for number, message in zip(numbers, messages, strict=True):
                try:
                    self.table.apply(number, projects.parse(message.data or b""))
                except ValueError as error:
                    log.error("skipping project event %d, which cannot be read: %s", number, error)
                    self.table.sequence = number

    async def _announced(self, _: Msg) -> None:
        with contextlib.suppress(InfrastructureError):
            await self.current()

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(_POLL)
            with contextlib.suppress(InfrastructureError):
                await self.catch_up()


async def follow(bus: Client, settings: Settings) -> Projects:
    followed = Projects(bus)
    await followed.open(settings)
    return followed
