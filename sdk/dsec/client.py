"""The way in: creating and finding sandboxes. Its other parts load on first use, so that a command starts sooner."""

from __future__ import annotations

import builtins
import functools
import os
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, TypedDict, Unpack

from dsec.blocking import Blocking, Forwarded, blocking, blocking_as, iterating, wait
from dsec.calls import AsyncCalls, Calls
from dsec.channel import Channel
from dsec.connection import Connection
from dsec.job import AsyncJob, Job
from dsec.opening import opening
from dsec.sandbox import AsyncSandbox, Sandbox, open_sandbox
from dsec.submission import collect, submit
from dsec.trajectory import Step, steps
from dsec_schemas import wire
from dsec_schemas.errors import Error
from dsec_schemas.sandboxes import Backend, Get, Info, List, Listing, Phase, Qos
from dsec_schemas.usage import Survey, Top

if TYPE_CHECKING:
    from dsec import history
    from dsec.images import AsyncImages, Images
    from dsec.nodes import AsyncNodes, Nodes
    from dsec.overview import AsyncOnlooker, Onlooker
    from dsec.projects import AsyncProjects, AsyncTokens, Projects, Tokens
    from dsec.rollouts import AsyncRollouts, Rollouts
    from dsec_schemas.projects import Role


class CreateOptions(TypedDict, total=False):
    """See `dsec_schemas.sandboxes.Spec` for the defaults."""

    layers: Sequence[str] | None
    backend: Backend
    cpu: float
    memory: int | str
    disk: int | str
    pids: int
    qos: Qos
    network: Sequence[str] | None
    protect: Sequence[str] | None
    env: Mapping[str, str] | None
    secrets: Mapping[str, str] | None
    user: str | None
    cwd: str | None
    login: bool
    entrypoint: bool
    labels: Mapping[str, str] | None
    node_labels: Mapping[str, str] | None
    idle_timeout: float
    pause_timeout: float
    trajectory: bool
    job: str | None
    key: str | None
    replay: bool
    timeout: float
    """How long the request may queue."""
    over_quota: Literal["queue", "raise"]
    """Past the project's quota, wait for room (the default), or raise `QuotaExceeded` at once."""
    on_wait: Callable[[str], object] | None
    """Told, every few seconds, what the request is waiting for."""


class AsyncClient(AsyncCalls):
    """Uses its arguments, else `DSEC_URL`, `DSEC_TOKEN` and `DSEC_CA`, else the cluster in `DSEC_HOME`.

    With `role="run"`, or `DSEC_ROLE=run`, a build or admin token acts where its project's run tokens do.
    """

    def __init__(
        self, url: str | None = None, token: str | None = None, *, ca: str | None = None, role: Role | None = None
    ) -> None:
        super().__init__(Connection(url, token, ca, role or (None if token else os.environ.get("DSEC_ROLE"))))
        self.project, self.role, _ = self._connection.holder
        """What the token says, which is true once the client has connected."""

    def __repr__(self) -> str:
        return f"AsyncClient(project={self.project!r}, role={self.role!r})"

    @functools.cached_property
    def images(self) -> AsyncImages:
        from dsec.images import AsyncImages

        return AsyncImages(self._connection, self.create)

    @functools.cached_property
    def look(self) -> AsyncOnlooker:
        from dsec.overview import AsyncOnlooker

        return AsyncOnlooker(self._connection)

    @functools.cached_property
    def rollouts(self) -> AsyncRollouts:
        from dsec.rollouts import AsyncRollouts

        return AsyncRollouts(self._connection, self.create)

    @functools.cached_property
    def nodes(self) -> AsyncNodes:
        from dsec.nodes import AsyncNodes

        return AsyncNodes(self._connection)

    @functools.cached_property
    def projects(self) -> AsyncProjects:
        from dsec.projects import AsyncProjects

        return AsyncProjects(self._connection)

    @functools.cached_property
    def tokens(self) -> AsyncTokens:
        from dsec.projects import AsyncTokens

        return AsyncTokens(self._connection)

    @opening
    async def create(self, image: str = "python", **options: Unpack[CreateOptions]) -> AsyncSandbox:
        """A running sandbox."""
        (sandbox,) = [item async for item in self._submit(1, image, options, numbered=False)]
        assert isinstance(sandbox, AsyncSandbox)
        return sandbox

    async def create_many(
        self,
        count: int,
        image: str = "python",
        *,
        return_exceptions: bool = False,
        progress: Callable[[int], object] | None = None,
        **options: Unpack[CreateOptions],
    ) -> builtins.list[Any]:
        """`count` sandboxes from one request. If one fails all are stopped, unless errors are to be returned.

        With `key`, they get the keys `<key>/0`, `<key>/1` and so on. `progress` is told how many have started.
        """
        return await collect(self._submit(count, image, options, return_exceptions=return_exceptions), progress)

    def create_each(
        self, count: int, image: str = "python", *, return_exceptions: bool = False, **options: Unpack[CreateOptions]
    ) -> AsyncGenerator[AsyncSandbox | Error, None]:
        """Like `create_many`, but gives each sandbox as it starts. Leaving early cancels the rest."""
        return self._submit(count, image, options, return_exceptions=return_exceptions)

    def _submit(
        self, count: int, image: str, options: CreateOptions, *, numbered: bool = True, return_exceptions: bool = False
    ) -> AsyncGenerator[AsyncSandbox | Error, None]:
        on_wait = options.pop("on_wait", None)
        fields = {name: value for name, value in options.items() if value is not None} | {"image": image}
        opener = functools.partial(open_sandbox, self._connection, options.get("secrets") or {})
        return submit(
            self._connection,
            count,
            fields,
            opener,
            numbered=numbered,
            return_exceptions=return_exceptions,
            on_wait=on_wait,
            prepare=self.images.first_use.prepare,
        )

    async def top(self, *, job: str | None = None) -> Top:
        """What the nodes, the project's jobs and its largest sandboxes use right now."""
        return await self._connection.lifecycle("top", wire.build(Survey, job=job), Top)

    def job(self, name: str) -> AsyncJob:
        async def members() -> builtins.list[tuple[Phase, AsyncSandbox]]:
            return [(info.state, self._handle(info)) for info in await self.list_info(job=name)]

        wire.build(Get, id=name)
        return AsyncJob(name, members)

    async def trajectory(self, sandbox_id: str) -> AsyncGenerator[Step, None]:
        """The steps of any sandbox, one at a time, for a week after they were taken."""

        async def begin(where: Connection) -> tuple[AsyncGenerator[Step, None], Step | None]:
            return (rest := steps(where, sandbox_id)), await anext(rest, None)

        rest, step = await self._connection.anywhere(begin)
        while step:
            yield step
            step = await anext(rest, None)

    async def attach(self, sandbox_id: str) -> AsyncSandbox:
        """A handle on a sandbox that has not ended."""

        async def find(where: Connection) -> AsyncSandbox:
            info = await Channel(where, wire.build(Get, id=sandbox_id).id).require_alive()
            return AsyncSandbox(where, info.id, info.key)

        return await self._connection.anywhere(find)

    async def info(self, sandbox_id: str) -> Info:
        """Of any sandbox, up to an hour after its end."""
        return await self._connection.anywhere(
            lambda where: where.lifecycle("get", wire.build(Get, id=sandbox_id), Info)
        )

    async def list_info(
        self, *, job: str | None = None, labels: Mapping[str, str] | None = None
    ) -> builtins.list[Info]:
        """The sandboxes that have not ended, oldest first."""
        items = []
        for where in self._connection.scopes:
            request = wire.build(List, job=job, labels=labels or {})
            while True:
                page = await where.lifecycle("list", request, Listing)
                items += page.items
                if not page.next:
                    break
                request.after = page.next
        return sorted(items, key=lambda info: info.created_at)

    def _handle(self, info: Info, key: str | None = None) -> AsyncSandbox:
        where = self._connection if info.scope == self._connection.project else self._connection.scopes[-1]
        return AsyncSandbox(where, info.id, key)

    async def list(
        self, *, job: str | None = None, labels: Mapping[str, str] | None = None
    ) -> builtins.list[AsyncSandbox]:
        """Handles on the sandboxes that have not ended, oldest first."""
        return [self._handle(info, info.key) for info in await self.list_info(job=job, labels=labels)]

    def events(
        self, *, after: int | None = 0, follow: bool = False, **filters: Unpack[history.Filters]
    ) -> AsyncGenerator[history.Record, None]:
        """The project's event log, after a sequence number, or from now if that is None."""
        from dsec import history

        return history.read(self._connection, history.Selection(**filters), after=after, follow=follow)

    async def close(self) -> None:
        """Stops no sandbox."""
        await self._stop_pools()
        await self._connection.close()

    async def __aenter__(self) -> Self:
        await self._connection.link()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Client(Blocking[AsyncClient], Calls):
    __doc__ = AsyncClient.__doc__

    def __init__(
        self, url: str | None = None, token: str | None = None, *, ca: str | None = None, role: Role | None = None
    ) -> None:
        super().__init__(AsyncClient(url, token, ca=ca, role=role))
        wait(self.aio.__aenter__())

    images: Forwarded[Images] = Forwarded()
    look: Forwarded[Onlooker] = Forwarded()
    rollouts: Forwarded[Rollouts] = Forwarded()
    nodes: Forwarded[Nodes] = Forwarded()
    projects: Forwarded[Projects] = Forwarded()
    tokens: Forwarded[Tokens] = Forwarded()
    project = Forwarded[str]()
    role = Forwarded[str]()
    create = blocking_as(Sandbox, AsyncClient.create)
    create_many = blocking_as(builtins.list[Sandbox], AsyncClient.create_many)
    create_each = iterating(Sandbox, AsyncClient.create_each)
    attach = blocking_as(Sandbox, AsyncClient.attach)
    info = blocking(AsyncClient.info)
    list_info = blocking(AsyncClient.list_info)
    list = blocking_as(builtins.list[Sandbox], AsyncClient.list)
    events = iterating(dict[str, Any], AsyncClient.events)
    trajectory = iterating(Step, AsyncClient.trajectory)
    top = blocking(AsyncClient.top)
    close = blocking(AsyncClient.close)

    def job(self, name: str) -> Job:
        return Job(self.aio.job(name))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
