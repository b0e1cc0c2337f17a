"""One create request, from sending it to its last outcome."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from dsec.connection import Connection
from dsec.sandbox import AsyncSandbox
from dsec_schemas import subjects, wire
from dsec_schemas.errors import Error, InfrastructureError
from dsec_schemas.sandboxes import Cancel, Create, Outcomes, Wait

GRACE = 10.0
"""Lifecycle ends a request at its deadline, and says why. The client gives up this much later."""


class Submission:
    def __init__(self, connection: Connection, request: Create, on_wait: Callable[[str], object] | None) -> None:
        self._connection, self._request, self._on_wait = connection, request, on_wait
        self._id = str(request.id)
        self._deadline = time.monotonic() + request.timeout + GRACE
        self.handed_over = 0
        self._sent = asyncio.ensure_future(connection.send(subjects.create(connection.project), wire.encode(request)))

    @property
    def finished(self) -> bool:
        return self.handed_over == self._request.count

    async def next_page(self) -> list[AsyncSandbox | Error]:
        """It asks for outcomes without waiting for JetStream's acknowledgement, which saves a round trip."""
        try:
            page = await self._connection.lifecycle("wait", Wait(request=self._id, after=self.handed_over), Outcomes)
            if not page.items:
                await self._check(page.waiting_for or "an answer")
        except Error as error:
            if self._request.count > 1:
                raise
            return [error]
        return [
            item.problem.exception() if item.problem else AsyncSandbox(self._connection, item.id, self._request.key)
            for item in page.items
        ]

    async def _check(self, waiting_for: str) -> None:
        if b'"error"' in (acknowledgement := await self._sent):
            raise InfrastructureError(f"the cluster did not queue the request: {acknowledgement.decode()}")
        if time.monotonic() > self._deadline:
            raise InfrastructureError(f"create waited {self._request.timeout:g} s for {waiting_for}")
        if self._on_wait:
            self._on_wait(waiting_for)

    async def cancel(self) -> None:
        """If this does not get through, the request's deadline and the idle timeout do the same."""
        if not self._sent.cancel() and not self._sent.cancelled():
            self._sent.exception()
        with contextlib.suppress(Error, TimeoutError):
            async with asyncio.timeout(GRACE):
                await self._connection.lifecycle("cancel", Cancel(request=self._id, after=self.handed_over), wire.Empty)
