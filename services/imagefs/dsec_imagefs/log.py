"""The catalog's JetStream stream, and this node's fold of it.

A writer announces each stored event before it answers its client. The announcement and the client's next
request reach another node over one connection, in that order, so `current` needs no round trip to know
that it is up to date.
"""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable
from typing import TypeVar

import nats
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription
from nats.js import api
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_delay, wait_fixed

from dsec_common.declaring import declare
from dsec_imagefs import events
from dsec_imagefs.catalog import Catalog
from dsec_imagefs.checkpoints import PART, SEAL, STREAM, Checkpoints
from dsec_imagefs.settings import ImageSettings
from dsec_imagefs.tables import Tables
from dsec_schemas import subjects, wire
from dsec_schemas.errors import InfrastructureError
from dsec_schemas.fields import new_id

log = logging.getLogger(__name__)
T = TypeVar("T")

FEWEST_EVENTS = 2000
ROWS_PER_EVENT = 20
"""Loading so many rows of a checkpoint costs about as much as replaying one event."""
MARGIN = 86400
"""The seconds of log that a cut leaves at least, unless the cluster keeps less history."""
_BUS_ERRORS = (nats.errors.Error, asyncio.TimeoutError)
_BATCH = 256


class Log:
    folder: str
    """This catalog's part of the store. Clusters can share a store, and gc stays out of the others' parts."""
    _announcements: Subscription
    _settings: ImageSettings

    def __init__(self, bus: Client) -> None:
        self._bus = bus
        self._js = bus.jetstream(timeout=3)
        self._reading = asyncio.Lock()
        self._seen = (-1, -1)
        self._checkpoints = Checkpoints(self._js)
        self._saved = 0
        """Where the log last had a piece of a checkpoint. One that another node has only begun counts too."""
        self.catalog = Catalog()

    async def open(self, settings: ImageSettings) -> None:
        self._settings = settings
        config = api.StreamConfig(name=STREAM, description=new_id(), subjects=["dsec.*.catalog.*"])
        info = await declare(self._bus, settings, config)
        self.folder = str(info.config.description)
        self._announcements = await self._bus.subscribe(subjects.CATALOG_CHANGED, cb=self._announced)
        await self.current()

    async def current(self) -> Catalog:
        """The catalog, with every change that any client has been told is done."""
        if self._seen != self._news():
            async with self._reading:
                if self._seen != (news := self._news()):
                    await self._read()
                    self._seen = news
        return self.catalog

    async def append(self, project: str, event: events.AnyEvent) -> None:
        """Store and apply an event. Raises the fold's error if the fold rejects it."""
        subject, payload = f"dsec.{project}.catalog.{event.kind}", wire.encode(event)
        stored = await _patiently("write to", lambda: self._js.publish(subject, payload))
        await self._bus.publish(subjects.CATALOG_CHANGED)
        async with self._reading:
            if stored.seq == self.catalog.sequence + 1:
                self.catalog.apply(stored.seq, project, event)
            elif stored.seq > self.catalog.sequence:
                await self._read()
        if (project, event.id) not in self.catalog.outcomes:
            raise InfrastructureError("this node fell too far behind the image catalog to tell if the change was made")
        if problem := self.catalog.outcomes[project, event.id]:
            raise problem.exception()

    def require_whole(self) -> None:
        """Call this before deleting anything: an event that was skipped may have been all that kept it."""
        if (number := self.catalog.unread) > self._settings.lost_catalog_event:
            raise InfrastructureError(
                f"event {number} of the image catalog is damaged, so nothing is deleted; check that `dsec image ls` "
                f"lacks no image, then start the cluster with DSEC_LOST_CATALOG_EVENT={number}"
            )

    async def keep_short(self) -> None:
        margin = min(MARGIN, self._settings.history)
        while True:
            await asyncio.sleep(random.uniform(0.5, 1.5) * min(60, margin))
            try:
                await self.shorten(margin)
            except (InfrastructureError, *_BUS_ERRORS) as error:
                log.warning("the image catalog's checkpoint and trimming must wait: %r", error)

    async def shorten(self, margin: float) -> None:
        """Take a checkpoint and cut the log, if replaying has come to cost more than loading."""
        if self._due():
            async with self._reading:
                await self._read()
            if self._due():
                self.require_whole()
                await self._checkpoints.trim(await self._checkpoints.save(Tables(self.catalog)), margin)

    def _due(self) -> bool:
        return self.catalog.sequence - self._saved >= max(FEWEST_EVENTS, self.catalog.rows / ROWS_PER_EVENT)

    def _news(self) -> tuple[int, int]:
        """Both are counted as bytes arrive, before any handler runs."""
        return self._announcements.delivered, self._bus.stats["reconnects"]

    async def _announced(self, _: Msg) -> None:
        await self.current()

    async def _read(self) -> None:
        async def fetch(number: int) -> api.RawStreamMsg | None:
            return None if number in self._checkpoints.parts else await self._js.get_msg(STREAM, number)

        async def read() -> None:
            kept = (await self._js.stream_info(STREAM)).state
            last = kept.last_seq
            if last and self.catalog.sequence < max(1, kept.first_seq - 1):  # at the start, or behind a cut
                self.catalog.become(await self._checkpoints.load(kept.first_seq))
            while (first := self.catalog.sequence + 1) <= last:
                numbers = range(first, min(first + _BATCH, last + 1))
                messages = await asyncio.gather(*map(fetch, numbers))
                for number, message in zip(numbers, messages, strict=True):
                    if not message or message.subject in (PART, SEAL):
                        self.catalog.sequence = self._saved = number
                        continue
                    project = subjects.project_of(message.subject or "")
                    try:
                        event = events.parse(message.data or b"")
                    except ValueError as error:
                        log.error("skipping catalog event %d, which cannot be read: %s", number, error)
                        self.catalog.sequence = self.catalog.unread = number
                    else:
                        self.catalog.apply(number, project, event)

        await _patiently("read", read)


async def _patiently(verb: str, call: Callable[[], Awaitable[T]]) -> T:
    """Outlasts a restart of the bus."""

    async def attempt() -> T:
        return await call()

    retry = retry_if_exception_type(_BUS_ERRORS)
    try:
        return await AsyncRetrying(retry=retry, stop=stop_after_delay(20), wait=wait_fixed(0.2), reraise=True)(attempt)
    except _BUS_ERRORS as error:
        raise InfrastructureError(f"cannot {verb} the image catalog: {error!r}") from None
