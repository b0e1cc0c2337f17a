"""Looking on. Nothing here resumes a sandbox, keeps it from idling out, uses it or adds to its trajectory."""

import asyncio
import contextlib
import time
from collections.abc import Sequence

from dsec import grading, history, timeline, trajectory
from dsec.blocking import Blocking, Forwarded, blocking, blocking_as
from dsec.channel import Channel
from dsec.connection import Connection
from dsec.sandbox import AsyncSandbox
from dsec_schemas import wire
from dsec_schemas.errors import InvalidRequest, NotFound
from dsec_schemas.overview import AskMembers, AskOverview, Members, Order, Overview, Place
from dsec_schemas.preview import Preview
from dsec_schemas.sandboxes import Get, Info
from dsec_schemas.usage import Survey, Top, Usage


class AsyncSight:
    """One sandbox, live or ended."""

    def __init__(self, connection: Connection, sandbox_id: str) -> None:
        self._connection, self.id = connection, sandbox_id

    async def info(self) -> Info:
        """With its usage, while it lives."""
        return await AsyncSandbox(self._connection, self.id).info()

    async def violations(self) -> list[grading.Violation]:
        return await grading.violations(self._connection, self.id)

    async def timeline(self) -> timeline.Timeline:
        return await timeline.explain(history.read(self._connection, history.Selection(sandbox=self.id)), self.id)

    async def changes(self) -> Preview:
        """What a container has changed since its baseline, with the text of small files."""
        channel = Channel(self._connection, self.id)
        if (await channel.require_alive()).started_at is None:
            raise InvalidRequest(f"sandbox {self.id} has not started")
        return (await channel.ask("peek", wire.Empty(), Preview))[0]

    async def steps(self, after: int = 0) -> tuple[list[trajectory.Stored], int | None]:
        """A page of its trajectory, as stored, and where the next begins."""
        return await trajectory.stored_page(self._connection, self.id, after)

    async def expand(self, stored: trajectory.Stored) -> trajectory.Step:
        return await trajectory.expand(self._connection, self.id, stored)


class AsyncOnlooker:
    """See `dsec_schemas.overview` for the tags. The job "" stands for the sandboxes without one."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def overview(self, *, job: str | None = None, window: int = 300) -> Overview:
        """Counts of the project's sandboxes, or of one job's, and what happened in the last `window` seconds."""
        request = wire.build(AskOverview, job=job, window=window)
        asks = [where.lifecycle("overview", request, Overview) for where in self._connection.scopes]
        return Overview.merge(await asyncio.gather(*asks))

    async def members(
        self,
        *,
        job: str | None = None,
        tags: Sequence[str] = (),
        search: str = "",
        order: Order = "newest",
        after: Place | None = None,
        at: float | None = None,
    ) -> Members:
        """One page of the sandboxes that have all of `tags`, ended ones included. Pass its `next` as `after`."""
        at = time.time() if at is None else at
        request = wire.build(AskMembers, job=job, tags=tags, search=search, order=order, after=after, at=at)
        asks = [where.lifecycle("members", request, Members) for where in self._connection.scopes]
        return Members.merge(await asyncio.gather(*asks))

    async def usage(self, job: str) -> Usage | None:
        """What the job's live sandboxes use right now."""
        request = wire.build(Survey, job=job or None)
        tops = await asyncio.gather(*(where.lifecycle("top", request, Top) for where in self._connection.scopes))
        parts = [top.jobs[job] for top in tops if job in top.jobs]
        return sum(parts, Usage()) if parts else None

    async def at(self, sandbox_id: str) -> AsyncSight:
        """In whichever of the token's scopes has its record or, once that has gone, its trajectory."""
        request, scopes = wire.build(Get, id=sandbox_id), self._connection.scopes
        if len(scopes) > 1:
            for where in scopes:
                with contextlib.suppress(NotFound):
                    await where.lifecycle("get", request, Info)
                    return AsyncSight(where, sandbox_id)
            for where in scopes[1:]:
                if (await trajectory.stored_page(where, sandbox_id))[0]:
                    return AsyncSight(where, sandbox_id)
        return AsyncSight(scopes[0], sandbox_id)


class Sight(Blocking[AsyncSight]):
    id = Forwarded[str]()
    info = blocking(AsyncSight.info)
    violations = blocking(AsyncSight.violations)
    timeline = blocking(AsyncSight.timeline)
    changes = blocking(AsyncSight.changes)
    steps = blocking(AsyncSight.steps)
    expand = blocking(AsyncSight.expand)


class Onlooker(Blocking[AsyncOnlooker]):
    overview = blocking(AsyncOnlooker.overview)
    members = blocking(AsyncOnlooker.members)
    usage = blocking(AsyncOnlooker.usage)
    at = blocking_as(Sight, AsyncOnlooker.at)
