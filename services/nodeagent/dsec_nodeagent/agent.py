"""The node agent: it follows lifecycle's orders, has the last word on what it admits, and sends heartbeats.

It holds no sandbox itself, so it can restart at any time: its keepers tell it what they have.
"""

import asyncio
import functools
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js.errors import NotFoundError

from dsec_common import bus
from dsec_common.event_log import append
from dsec_common.service import background
from dsec_common.settings import Settings
from dsec_nodeagent import figures, layers, orders
from dsec_nodeagent.capacity import MAX_STARTING, Capacity
from dsec_nodeagent.container.cgroups import Tree
from dsec_nodeagent.keepers import Keeper, Keepers
from dsec_nodeagent.messages import Held, Launched
from dsec_nodeagent.moving.drain import Drainage
from dsec_nodeagent.moving.messages import Export, Exported, Gone, Receive, Received, Staying
from dsec_nodeagent.pulse import Pulse
from dsec_nodeagent.vm import support
from dsec_schemas import events, streams, subjects, wire
from dsec_schemas.errors import Error, InfrastructureError, InvalidRequest, QuotaExceeded
from dsec_schemas.nodes import Drain, Draining, Heartbeat
from dsec_schemas.sandboxes import Backend

log = logging.getLogger(__name__)
M = TypeVar("M", bound=wire.Model)

MAX_ATTEMPTS = 3
"""A sandbox that fails to start goes to another node until it has been placed this often."""

STOCK_TIMEOUT = 15.0
DRAIN_TICK = 0.5
FORK_WINDOW = 10.0


class Agent:
    def __init__(self, settings: Settings, nats: Client) -> None:
        self._settings, self._nats, self._node = settings, nats, settings.node
        self._reach, self._drainage = layers.Reach(settings, nats), Drainage(settings)
        self._backends: list[Backend] = ["container", "fncall", *support.backends()]
        tree = Tree(settings.cgroups, settings.node)
        self._capacity = Capacity(settings, tree)
        self._processes = Keepers(settings, tree)
        self._keepers: list[Keeper] = []
        self._growing = asyncio.Lock()
        self._holders: dict[str, Keeper] = {}
        self._starting: dict[str, asyncio.Task[None]] = {}
        self._graders: set[str] = set()
        self._checkpoints: dict[str, Keeper] = {}
        """Who has lately been given the forks of each, away from their parent."""
        self._draining: asyncio.Task[None] | None = None
        self._seen: dict[str, int] = {}
        self._pulse = Pulse()

    async def open(self) -> None:
        await self._nats.subscribe(subjects.event("*", "*", "node", self._node, "ended"), cb=self._note_end)
        await self._nats.subscribe(subjects.agent(self._node, "gone"), cb=self._note_gone)
        for keeper in await self._processes.find():
            self._adopt(keeper)
            try:
                await asyncio.wait_for(self._take_stock(keeper), STOCK_TIMEOUT)
            except TimeoutError:  # the next agent has a new connection, perhaps to another server
                raise InfrastructureError(f"keeper {keeper.id} lives, but does not answer on the bus") from None
        await asyncio.gather(*(self._add_keeper() for _ in range(self._wanted_keepers - len(self._keepers))))
        await bus.serve(self._nats, subjects.nodes(self._node, "*"), self._administer)
        await bus.serve(self._nats, subjects.agent(self._node, "receive"), self._receive)
        await bus.serve(self._nats, subjects.agent(self._node, "export"), self._export)
        self._follow_drainage()
        await self._nats.subscribe(subjects.ROLL_CALL, cb=self._beat)
        await self._beat()
        figures.of_node(self._nats, lambda: self._heartbeat)
        background(self._keep_beating(), vital=True)

    @property
    def _wanted_keepers(self) -> int:
        return max(1, min(self._capacity.cpus // 4, 16))

    async def _add_keeper(self) -> Keeper:
        self._adopt(keeper := await self._processes.start())
        return keeper

    def _adopt(self, keeper: Keeper) -> None:
        self._keepers.append(keeper)
        background(self._outlive(keeper), vital=True)

    async def _outlive(self, keeper: Keeper) -> None:
        """Lifecycle sees from the next heartbeat that this keeper's sandboxes are lost."""
        await self._processes.wait(keeper)
        log.warning("keeper %d ended, with %d sandboxes", keeper.id, len(keeper.sandboxes))
        self._keepers.remove(keeper)
        self._drop(list(keeper.sandboxes))
        self._pulse.hurry()
        await self._processes.clear(keeper.id)

    async def _take_stock(self, keeper: Keeper) -> None:
        try:
            held = await self._tell(keeper, "held", wire.Empty(), Held)
        except InfrastructureError:
            return
        self._drop([key for key in keeper.sandboxes - set(held.ids) if key not in self._starting])
        self._hold(keeper, held.ids)

    def _hold(self, keeper: Keeper, ids: list[str]) -> None:
        keeper.sandboxes.update(ids)
        self._holders.update(dict.fromkeys(ids, keeper))

    def _drop(self, ids: list[str]) -> None:
        for sandbox_id in ids:
            self._capacity.release(sandbox_id)
            if keeper := self._holders.pop(sandbox_id, None):
                keeper.sandboxes.discard(sandbox_id)
        self._pulse.note(len(ids))

    async def _note_end(self, message: Msg) -> None:
        self._drop(wire.decode(events.Ended, message.data).ids)

    async def _note_gone(self, message: Msg) -> None:
        gone = wire.decode(Gone, message.data)
        if (keeper := self._holders.get(gone.sandbox)) and keeper.id == gone.keeper:
            self._drop([gone.sandbox])

    async def _administer(self, message: Msg) -> Draining:
        """Only the cluster's administrator may publish here."""
        verb = message.subject.rpartition(".")[2]
        if verb in ("drain", "undrain"):
            self._drainage.change(wire.decode(Drain, message.data) if verb == "drain" else None)
            await self._beat()
            self._follow_drainage()
        elif verb != "progress":
            raise InvalidRequest(f"a node has no request {verb!r}; it has drain, undrain and progress")
        return self._drainage.progress(self._holders.keys() | self._starting.keys())

    def _follow_drainage(self) -> None:
        if self._drainage.request and (not self._draining or self._draining.done()):
            self._draining = background(self._drain(), vital=True)

    async def _drain(self) -> None:
        """Keepers begin moves only while they are asked to."""
        while request := self._drainage.request:
            subject = functools.partial(subjects.keeper, self._node, verb="drain")
            asked = [
                bus.ask(self._nats, subject(one.id), request, Staying, 2) for one in self._keepers if one.sandboxes
            ]
            answers = await asyncio.gather(*asked, return_exceptions=True)
            self._drainage.note(answer for answer in answers if isinstance(answer, Staying))
            await asyncio.sleep(DRAIN_TICK)

    async def _receive(self, message: Msg) -> Received:
        """Another node's keeper asks again and again, until a copy of its sandbox is ready here."""
        request = wire.decode(Receive, message.data)
        order, (sandbox_id,) = request.order, request.order.ids
        self._count_ticket(order)
        if new := sandbox_id not in self._holders:
            lack, emptiest = await self._reach.lack(order.root.layers), await self._emptiest(1)
            room, reason = self._room(order.spec.backend)
            if lack or not room:
                raise QuotaExceeded(lack or reason)
            self._capacity.admit(sandbox_id, order.spec.backend)
            self._hold(self._holders.get(sandbox_id, emptiest), [sandbox_id])
        keeper = self._holders[sandbox_id]
        try:
            answer = await self._tell(keeper, "receive", request, Received)
        except Error:
            self._drop([sandbox_id] * new)
            raise
        if keeper in self._keepers:
            self._hold(keeper, [sandbox_id])  # in case word of an earlier copy's end has crossed this request
        return answer

    async def _export(self, message: Msg) -> Exported:
        request = wire.decode(Export, message.data)
        if not (keeper := self._holders.get(request.sandbox)):
            raise InfrastructureError(f"node {self._node} no longer holds sandbox {request.sandbox}")
        return await self._tell(keeper, "export", request, Exported)

    async def _tell(self, keeper: Keeper, verb: str, request: wire.Model, reply: type[M]) -> M:
        while keeper in self._keepers:
            try:
                return await bus.ask(self._nats, subjects.keeper(self._node, keeper.id, verb), request, reply, 3)
            except bus.Unanswered:
                await asyncio.sleep(0.05)
        raise InfrastructureError("the sandbox's keeper died")

    async def obey(self, message: Msg) -> None:
        """Carry out one order. Called in the order of the log, and again for one that was not finished."""
        order = events.parse(message.data)
        assert isinstance(order, events.About)
        if isinstance(order, events.Assigned):
            await self._admit(order, again=message.metadata.num_delivered > 1)
        else:
            await self._stop(order)

    def _count_ticket(self, order: events.Assigned) -> None:
        ticket = order.ticket
        self._seen[ticket.placer] = max(ticket.serial, self._seen.get(ticket.placer, 0))
        self._pulse.note(len(order.ids))

    async def _admit(self, order: events.Assigned, again: bool) -> None:
        self._count_ticket(order)
        room, reason = self._room(order.spec.backend)
        if order.spec.is_grader:
            room = max(room, self._grader_room())
        accepted, refused = order.ids[:room], order.ids[room:]
        if again:  # what we do not hold may have been refused already, and may run elsewhere by now
            accepted = [key for key in order.ids if key in self._holders]
            refused, reason = [key for key in order.ids if key not in self._holders], "its agent restarted"
        task = asyncio.current_task()
        assert task
        for sandbox_id in accepted:
            self._capacity.admit(sandbox_id, order.spec.backend)
        self._starting.update(dict.fromkeys(accepted, task))
        if order.spec.is_grader:
            self._graders.update(accepted)
        try:
            if refused:
                await self._refuse(order, refused, reason)
            if accepted:
                await self._launch(order.model_copy(update={"ids": accepted}))
        finally:
            for sandbox_id in accepted:
                self._starting.pop(sandbox_id, None)
            self._pulse.note(len(accepted))

    async def _launch(self, order: events.Assigned) -> None:
        if order.ids[0] not in self._holders and (lack := await self._reach.lack(order.root.layers)):
            self._drop(order.ids)
            await self._refuse(order, order.ids, lack)
            return
        try:
            await layers.mount(self._settings, self._nats, order.root.layers)
            keeper = self._holders.get(order.ids[0]) or await self._choose_keeper(order)
            self._hold(keeper, order.ids)
            result = await self._tell(keeper, "start", order, Launched)
        except Error as error:
            result = Launched(failed=order.ids, problem=wire.Problem.of(error))
        if not result.problem:
            return
        self._drop(result.failed)
        if isinstance(result.problem.exception(), InfrastructureError) and order.attempt < MAX_ATTEMPTS:
            await self._refuse(order, result.failed, result.problem.message)
        else:
            await append(self._nats, order.answer(events.Ended, result.failed, ending="failed", problem=result.problem))

    async def _refuse(self, order: events.Assigned, ids: list[str], reason: str) -> None:
        await self._beat()
        await append(self._nats, order.answer(events.Refused, ids, attempt=order.attempt, reason=reason))

    async def _choose_keeper(self, order: events.Assigned) -> Keeper:
        """A fork goes where its checkpoint is, or will be."""
        count = len(order.ids)
        if not (origin := order.spec.origin):
            return await self._emptiest(count)
        for keeper in (self._holders.get(origin.sandbox), self._checkpoints.get(origin.checkpoint)):
            if keeper and keeper in self._keepers:
                if len(keeper.sandboxes) + count <= self._capacity.per_keeper * 3 // 2:
                    return keeper
                if origin.grader:
                    raise QuotaExceeded("the keeper that holds the sandbox is full, and a grader starts beside it")
        keeper = self._checkpoints[origin.checkpoint] = await self._emptiest(count)
        asyncio.get_running_loop().call_later(FORK_WINDOW, self._checkpoints.pop, origin.checkpoint, None)
        return keeper

    async def _emptiest(self, count: int) -> Keeper:
        async with self._growing:
            emptiest = min(self._keepers, key=lambda keeper: len(keeper.sandboxes), default=None)
            if emptiest and len(emptiest.sandboxes) + count <= self._capacity.per_keeper:
                return emptiest
            return await self._add_keeper()

    async def _stop(self, order: events.About) -> None:
        if starts := {task for key in order.ids if (task := self._starting.get(key))}:
            await asyncio.wait(starts)
        groups: dict[Keeper, list[str]] = defaultdict(list)
        for sandbox_id in order.ids:
            if keeper := self._holders.get(sandbox_id):
                groups[keeper].append(sandbox_id)
        unknown = [key for key in order.ids if key not in self._holders]
        for keeper, ids in groups.items():
            await self._tell(keeper, "stop", order.model_copy(update={"ids": ids}), wire.Empty)
        if unknown and isinstance(order, events.Stopping):
            await append(self._nats, order.answer(events.Ended, unknown, ending="stopped"))

    def _room(self, backend: Backend = "container") -> tuple[int, str]:
        if self._drainage.request:
            return 0, "it is drained"
        return self._capacity.room(self._count(), len(self._starting), backend)

    def _grader_room(self) -> int:
        self._graders = {key for key in self._graders if key in self._holders or key in self._starting}
        return max(0, self._capacity.cpus - len(self._graders))

    def _count(self) -> int:
        return len(self._holders) + sum(key not in self._holders for key in self._starting)

    async def _beat(self, _roll_call: Msg | None = None) -> None:
        self._capacity.measure()
        room, reason = self._room()
        most = self._count() + room
        if (burst := max(0, MAX_STARTING - len(self._starting))) < room:
            room, reason = burst, f"it starts {MAX_STARTING} at a time"
        self._heartbeat = heartbeat = Heartbeat(
            node=self._node,
            at=time.time_ns(),
            keepers=sorted(self._processes.alive),
            backends=self._backends,
            labels=self._settings.node_labels,
            largest=self._capacity.largest,
            capacity=self._capacity.sandboxes,
            sandboxes=self._count(),
            room=room,
            nearest_limit=reason,
            most=most,
            drained=bool(self._drainage.request),
            out_of_reach=self._reach.lacking(),
            grader_room=self._grader_room(),
            usage=self._capacity.usage,
            seen=self._seen,
        )
        self._pulse.sent(room)
        await self._nats.publish(subjects.heartbeat(self._node), wire.encode(heartbeat))

    async def _keep_beating(self) -> None:
        reconnects = 0
        while True:
            await self._pulse.due()
            if reconnects != (reconnects := self._nats.stats["reconnects"]):  # we may have missed an `ended`
                for keeper in self._keepers:
                    background(self._take_stock(keeper))
            await self._beat()


async def _await_log(nats: Client) -> None:
    """Lifecycle declares it, and may be starting at the same time."""
    while True:
        with suppress(NotFoundError):
            await nats.jetstream().stream_info(streams.EVENTS)
            return
        await asyncio.sleep(0.05)


@asynccontextmanager
async def serve(settings: Settings) -> AsyncIterator[None]:
    nats = await bus.connect(settings)
    agent = Agent(settings, nats)
    await agent.open()
    await _await_log(nats)
    await orders.follow(nats, settings.node, agent.obey)
    yield
