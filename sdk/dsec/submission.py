"""Create requests, from sending them to their last outcome."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, Protocol, TypeVar

from dsec.connection import Connection, abandon
from dsec_schemas import subjects, wire
from dsec_schemas.errors import Error, InfrastructureError
from dsec_schemas.fields import new_id
from dsec_schemas.sandboxes import NOT_YET_READ, Cancel, Create, Outcome, Outcomes, Wait, shard_for

GRACE = 10.0
"""Lifecycle ends a request at its deadline, and says why. The client gives up this much later."""

RESEND_AFTER = 9.0
"""A stored request can go missing while the bus's servers change leaders. Sending it again creates nothing more."""


class Handle(Protocol):
    key: str | None

    async def stop(self) -> None: ...


H = TypeVar("H", bound=Handle)


class Submission:
    def __init__(self, connection: Connection, request: Create, on_wait: Callable[[str], object] | None) -> None:
        self._connection, self.request, self._on_wait = connection, request, on_wait
        self._id = str(request.id)
        self._shard = shard_for(connection.project, self._id, request.key)
        self._deadline = time.monotonic() + request.timeout + GRACE
        self.handed_over = 0
        self._patience = RESEND_AFTER
        self._send()

    def _send(self) -> None:
        subject, payload = subjects.create(self._connection.project, ">"), wire.encode(self.request, sparse=True)
        self._sent, self._sent_at = asyncio.ensure_future(self._connection.send(subject, payload)), time.monotonic()

    @property
    def finished(self) -> bool:
        return self.handed_over == self.request.count

    async def next_page(self) -> list[Outcome | Error]:
        """It asks for outcomes without waiting for JetStream's receipt, which saves a round trip."""
        try:
            page = await self._connection.lifecycle(
                f"{self._shard}.wait", Wait(request=self._id, after=self.handed_over), Outcomes
            )
            if not page.items:
                await self._check(page.waiting_for or "an answer")
        except Error as error:
            if self.request.count > 1:
                raise
            return [error]
        return [item.problem.exception() if item.problem else item for item in page.items]

    async def _check(self, waiting_for: str) -> None:
        await self._sent
        if time.monotonic() > self._deadline:
            raise InfrastructureError(f"create waited {self.request.timeout:g} s for {waiting_for}")
        if waiting_for == NOT_YET_READ and time.monotonic() > self._sent_at + self._patience:
            self._patience *= 2  # lifecycle may only be behind
            self._send()
        if self._on_wait:
            self._on_wait(waiting_for)

    async def cancel(self) -> None:
        """If this does not get through, the request's deadline and the idle timeout do the same."""
        abandon(self._sent)
        if self.request.replay:  # the rollout may be an old one
            return
        with contextlib.suppress(Error, TimeoutError):
            async with asyncio.timeout(GRACE):
                await self._connection.lifecycle(
                    f"{self._shard}.cancel", Cancel(request=self._id, after=self.handed_over), wire.Empty
                )


async def submit(
    connection: Connection,
    count: int,
    fields: dict[str, Any],
    open_handle: Callable[[Outcome, Create], Awaitable[H]],
    *,
    numbered: bool,
    return_exceptions: bool = False,
    on_wait: Callable[[str], object] | None = None,
    prepare: Callable[[Create, Callable[[str], object] | None], Awaitable[None]] | None = None,
) -> AsyncGenerator[H | Error, None]:
    """Each sandbox as it starts. Leaving early cancels the rest. If `numbered`, a key becomes `<key>/0` and so on."""
    if count == 0:
        return
    if (key := fields.get("key")) is None or not numbered:
        requests = [wire.build(Create, id=new_id(), count=count, **fields)]
    else:
        wire.build(Create, count=count, image="any")
        requests = [wire.build(Create, id=new_id(), **fields | {"key": f"{key}/{n}"}) for n in range(count)]
    try:
        if prepare:
            await prepare(requests[0], on_wait)
    except Error as error:
        if not return_exceptions:
            raise
        for _ in range(count):
            yield error
        return
    submissions = [Submission(connection, request, on_wait) for request in requests]
    try:
        for submission in submissions:
            while not submission.finished:
                for outcome in await submission.next_page():
                    if isinstance(outcome, Error) and not return_exceptions:
                        raise outcome
                    item = outcome if isinstance(outcome, Error) else await open_handle(outcome, submission.request)
                    submission.handed_over += 1
                    yield item
    finally:
        if unfinished := [submission.cancel() for submission in submissions if not submission.finished]:
            await asyncio.gather(*unfinished)


async def collect(items: AsyncGenerator[H | Error, None], progress: Callable[[int], object] | None = None) -> list[Any]:
    """All of them, or none: on a failure, those that have no key are stopped."""
    made: list[H | Error] = []
    try:
        async with contextlib.aclosing(items):
            async for item in items:
                made.append(item)
                if progress:
                    progress(len(made))
    except BaseException:
        stops = [item.stop() for item in made if not isinstance(item, Error) and not item.key]
        await asyncio.gather(*stops, return_exceptions=True)
        raise
    return made
