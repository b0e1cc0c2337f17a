"""A client's pools. It makes one when a call first needs it, and adds others on further nodes while calls queue.

A pool ends by itself when idle. The client stops using it well before that, so that no call meets its end.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Iterable

from dsec.call_request import POOL_IDLE
from dsec.channel import Channel
from dsec.connection import Connection, abandon
from dsec.image_layers import Layers
from dsec.sources.first_use import FirstUse
from dsec.submission import Submission
from dsec_schemas import subjects, wire
from dsec_schemas.errors import Error, InfrastructureError, NotFound, SandboxLost
from dsec_schemas.fields import new_id
from dsec_schemas.images import Resolve, Resolved, Root, pinned
from dsec_schemas.operations import Release
from dsec_schemas.sandboxes import Create, Spec, Stop

MAX_IN_FLIGHT = 200
"""On one pool. Further calls wait in the client."""
CROWDED = 0.5
"""Seconds in a node's queue that make a client look for another node."""
MAX_GROWTH_PAUSE = 30.0
TRUSTED = 1.0
"""A pool that has been idle for longer is asked whether it lives, so that its loss fails no later call."""


class Pool:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.places = asyncio.Semaphore(MAX_IN_FLIGHT)
        self.calls = 0
        self.used = time.time()  # the monotonic clock stands still while a laptop sleeps
        self.gone = False
        self._node = ""

    @property
    def usable(self) -> bool:
        return not self.gone and (self.calls > 0 or time.time() - self.used < POOL_IDLE / 2)

    async def node(self) -> str:
        self._node = self._node or str((await self.channel.info()).node)
        return self._node

    async def check(self) -> None:
        try:
            await self.channel.ask("release", Release(), wire.Empty)
            self.used = time.time()
        except (NotFound, SandboxLost):
            self.gone = True

    async def stop(self) -> None:
        await self.channel.connection.lifecycle("stop", Stop(id=self.channel.sandbox_id), wire.Empty)


class Group:
    """The pools for one `Spec`, each on a node of its own."""

    def __init__(self, connection: Connection, spec: Spec) -> None:
        self._connection, self._spec = connection, spec
        self.pools: list[Pool] = []
        self.making: asyncio.Task[None] | None = None
        self._pause, self._grow_after = CROWDED, 0.0

    async def _add(self) -> None:
        taken = [await pool.node() for pool in self.pools if pool.usable]
        request = wire.build(Create, id=new_id(), avoid_nodes=taken[:256], **self._spec.model_dump(exclude_unset=True))
        if taken:  # one more pool is not worth waiting for
            request.over_quota = "raise"
        submission = Submission(self._connection, request, None)
        try:
            while not (page := await submission.next_page()):
                pass
            if isinstance(page[0], Error):
                raise page[0]
        except BaseException:
            await submission.cancel()
            raise
        pool = Pool(Channel(self._connection, page[0].id))
        if taken and await pool.node() in taken:
            self._pause = min(2 * self._pause, MAX_GROWTH_PAUSE)
            return await pool.stop()
        self._pause = CROWDED
        return self.pools.append(pool)

    def _start_adding(self) -> asyncio.Task[None]:
        def done(task: asyncio.Task[None]) -> None:
            abandon(task)
            self.making, self._grow_after = None, time.monotonic() + self._pause

        if not self.making:
            self.making = asyncio.create_task(self._add())
            self.making.add_done_callback(done)
        return self.making

    def note_queued(self, seconds: float) -> None:
        if seconds > CROWDED and time.monotonic() > self._grow_after:
            self._start_adding()

    @contextlib.asynccontextmanager
    async def channel(self) -> AsyncIterator[Channel]:
        """To the least busy pool. A call on a pool that has ended may have run, so it is never sent elsewhere."""
        for pool in self.pools:
            if pool.usable and not pool.calls and time.time() - pool.used > TRUSTED:
                await pool.check()
        while not (usable := [pool for pool in self.pools if pool.usable]):
            await asyncio.shield(self._start_adding())
        self.pools = usable
        pool = min(usable, key=lambda pool: pool.calls)
        pool.calls += 1
        try:
            async with pool.places:
                yield pool.channel
            pool.used = time.time()
        except (NotFound, SandboxLost) as error:
            pool.gone = True
            raise InfrastructureError(f"the pool that held the call has ended: {error}") from None
        finally:
            pool.calls -= 1


class Pools:
    """Those of one event loop."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._first_use = connection, FirstUse(Layers(connection))
        self._groups: dict[tuple[str, tuple[str, ...]], Group] = {}
        self._looked_up: dict[tuple[str, ...], tuple[float, asyncio.Task[Root]]] = {}

    async def group(self, spec: Spec, since: float) -> Group:
        """For the images that `spec`'s names stood for at some time after `since`, so a moved tag is followed."""
        names = (spec.image, *spec.layers)
        began, lookup = self._looked_up.get(names, (-math.inf, None))
        if not lookup or began < since or (lookup.done() and lookup.exception()):
            lookup = asyncio.create_task(self._look_up(spec))
            lookup.add_done_callback(abandon)
            self._looked_up[names] = time.monotonic(), lookup
        root = lookup.result() if lookup.done() else await asyncio.shield(lookup)
        key = spec.model_dump_json(exclude_unset=True), tuple(root.digests.values())
        if key not in self._groups:
            self._forget_idle()
            self._groups[key] = Group(self._connection, _pinned(spec, root))
        return self._groups[key]

    async def _look_up(self, spec: Spec) -> Root:
        with contextlib.suppress(NotFound):
            return await self._resolve(spec)
        await self._first_use.prepare(Create(image=spec.image, layers=spec.layers), None)
        return await self._resolve(spec)

    async def _resolve(self, spec: Spec) -> Root:
        subject, request = (
            subjects.images(self._connection.project, "resolve"),
            Resolve(image=spec.image, layers=spec.layers),
        )
        deadline = time.monotonic() + Create.model_fields["timeout"].default
        while not (answer := (await self._connection.ask(subject, request, Resolved))[0]).root:
            if time.monotonic() > deadline:
                raise InfrastructureError(f"the call gave up waiting for {answer.waiting_for}")
        return answer.root

    def _forget_idle(self) -> None:
        self._groups = {key: group for key, group in self._groups.items() if group.making or _usable([group])}
        self._looked_up = {
            names: entry for names, entry in self._looked_up.items() if time.monotonic() - entry[0] < POOL_IDLE
        }

    async def stop(self) -> None:
        """If this does not get through, the idle timeout does the same."""
        making = [task for group in self._groups.values() if (task := group.making) and task.cancel()]
        for _, lookup in self._looked_up.values():
            abandon(lookup)
        stops = [pool.stop() for pool in _usable(self._groups.values())]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(2):
                await asyncio.gather(*making, *stops, return_exceptions=True)


def _pinned(spec: Spec, root: Root) -> Spec:
    """So that a pool that is added later has the same images, even if a tag has moved by then."""
    image, *layers = (pinned(name, root.digests[name]) for name in (spec.image, *spec.layers))
    return spec.model_copy(update={"image": image, "layers": layers})


def _usable(groups: Iterable[Group]) -> list[Pool]:
    return [pool for group in groups for pool in group.pools if pool.usable]
