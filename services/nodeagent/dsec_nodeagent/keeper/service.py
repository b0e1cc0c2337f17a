"""A keeper on the bus: it starts and stops sandboxes, subscribes to their subjects, and reports their life."""

import asyncio
import functools
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from dsec_common import bus, layer_health
from dsec_common.event_log import append
from dsec_common.service import background
from dsec_common.settings import Settings
from dsec_nodeagent import backends, figures
from dsec_nodeagent.container.runtime import Runtime
from dsec_nodeagent.keeper.backend import Backend, Host
from dsec_nodeagent.keeper.relief import Relief
from dsec_nodeagent.keeper.sandbox import Sandbox
from dsec_nodeagent.messages import Held, Launched
from dsec_nodeagent.moving.messages import POLL, Export, Gone, Pull, Receive, Received, Settle
from dsec_nodeagent.network.control import Network, Router
from dsec_schemas import events, subjects, wire
from dsec_schemas.errors import Error, InfrastructureError, Moving, NotFound, SandboxLost
from dsec_schemas.nodes import Drain
from dsec_schemas.operations import Request
from dsec_schemas.sandboxes import Ending
from dsec_schemas.usage import Survey, Top, Usage

if TYPE_CHECKING:
    from dsec_nodeagent.moving.traffic import Traffic

log = logging.getLogger(__name__)

STARTING_AT_ONCE = 8
REMEMBERED = 10_000
TIDY_INTERVAL = 2.0


@dataclass(slots=True)
class Entry:
    id: str
    order: events.Assigned
    sandbox: Sandbox
    subscription: Subscription
    since: float
    reported: bool = False
    """Whether the log has its start."""
    timer: asyncio.TimerHandle | None = None
    ending: asyncio.Task[None] | None = None


class Keeper:
    def __init__(self, settings: Settings, nats: Client, keeper_id: int, directory: Path) -> None:
        self._settings, self._nats, self._id = settings, nats, keeper_id
        self.runtime = Runtime(settings, keeper_id, directory)
        self._host = Host(settings, nats, directory, self.runtime)
        self._router = Router(self._host)
        self._backends: dict[str, Backend] = {}
        self._entries: dict[str, Entry] = {}
        self._starting: dict[str, asyncio.Task[Error | None]] = {}
        self._ended: dict[str, str] = {}
        """Each one's ending, or "moved"."""
        self._slots = asyncio.Semaphore(STARTING_AT_ONCE)
        self._last_start = 0.0

    @functools.cached_property
    def _traffic(self) -> "Traffic":
        from dsec_nodeagent.moving.traffic import Traffic

        return Traffic(self._router, self._id, self._build, self._take_in, self._leave)

    async def handle(self, message: Msg) -> bus.Reply:
        """The requests of the node agent, and of other keepers. They may repeat any of them."""
        match message.subject.rpartition(".")[2]:
            case "metrics":
                return figures.own()
            case "held":
                return Held(ids=list(self._entries.keys() | self._starting.keys()))
            case "top":
                return await self._survey(wire.decode(Survey, message.data))
            case "drain":
                settled = [entry.sandbox for entry in self._entries.values() if entry.reported and not entry.ending]
                return self._traffic.departures.drain(wire.decode(Drain, message.data), settled)
            case "export":
                if not (entry := self._entries.get((export := wire.decode(Export, message.data)).sandbox)):
                    raise InfrastructureError(f"node {self._settings.node} no longer holds sandbox {export.sandbox}")
                return await self._traffic.departures.export(entry.sandbox, export)
            case "pull":
                return await self._traffic.outbox.pull(wire.decode(Pull, message.data))
            case "settle":
                return await self._traffic.outbox.settle(wire.decode(Settle, message.data))
            case "receive":
                return await self._receive(wire.decode(Receive, message.data))
        order = events.parse(message.data)
        if isinstance(order, events.Assigned):
            return await self._start_all(order)
        assert isinstance(order, events.About)
        for sandbox_id in order.ids:
            if task := self._starting.get(sandbox_id):
                await task
        ending: Ending = "stopped"
        error = None
        if isinstance(order, events.Closed) and order.ending == "lost" and order.problem:  # while we were out of reach
            ending, error = "lost", order.problem.exception()
        entries = [entry for key in order.ids if (entry := self._entries.get(key))]
        await asyncio.gather(*(self._end(entry, ending, error) for entry in entries))
        return wire.Empty()

    def sandboxes(self) -> list[Sandbox]:
        return [entry.sandbox for entry in self._entries.values() if not entry.ending]

    def _usage(self, sandbox_id: str) -> Usage:
        """A pool of function calls is many containers, named after it."""
        containers = self.runtime.containers
        names = [sandbox_id] if sandbox_id in containers else [n for n in containers if n.startswith(f"{sandbox_id}.")]
        return sum((containers[name].usage() for name in names), Usage()).model_copy(update={"sandboxes": 1})

    async def _survey(self, survey: Survey) -> Top:
        top = Top()
        for sandbox in self.sandboxes():
            spec = sandbox.order.spec
            if sandbox.order.project == survey.project and survey.job in (None, spec.job):
                top.busiest[sandbox.id] = usage = self._usage(sandbox.id)
                top.add(spec.job or "", usage)
                await asyncio.sleep(0)
        top.trim()
        return top

    async def _start_all(self, order: events.Assigned) -> Launched:
        self._last_start = time.monotonic()
        for sandbox_id in order.ids:
            if not any(sandbox_id in known for known in (self._entries, self._starting, self._ended)):
                self._starting[sandbox_id] = background(self._start(sandbox_id, order))
        tasks = {key: task for key in order.ids if (task := self._starting.get(key))}
        failures = {key: error for key, task in tasks.items() if (error := await task)}
        if started := [key for key in order.ids if key in self._entries]:
            await append(self._nats, order.answer(events.Started, started, keeper=self._id))
            for entry in filter(None, map(self._entries.get, started)):
                entry.reported = True
        problem = next((wire.Problem.of(error) for error in failures.values()), None)
        return Launched(failed=list(failures), problem=problem)

    async def _start(self, sandbox_id: str, order: events.Assigned) -> Error | None:
        try:
            if (origin := order.spec.origin) and origin.sandbox not in self._entries:
                _kept = await self._traffic.arrivals.checkpoint(order, origin)
            async with self._slots:
                await self._create(sandbox_id, order)
        except Error as error:
            return error
        except Exception as error:
            log.exception("starting %s", sandbox_id)
            return InfrastructureError(f"the node could not start the sandbox: {error}")
        finally:
            del self._starting[sandbox_id]
        return None

    async def _create(self, sandbox_id: str, order: events.Assigned) -> None:
        spec, given, since = order.spec, order, time.time()
        if spec.is_grader:  # its log hides the parent's secrets, but no backend gets them
            given = order.model_copy(update={"spec": spec.model_copy(update={"secrets": {}})})
        sandbox = await self._build(sandbox_id, order, given)
        await self._enter(sandbox, since, entrypoint=spec.entrypoint)

    async def _build(self, sandbox_id: str, order: events.Assigned, given: events.Assigned) -> Sandbox:
        """Its backend and its network get the order `given`."""
        if (name := order.spec.backend) not in self._backends:
            self._backends[name] = backends.load(name, self._host)
        runner = await self._backends[name].create(sandbox_id, given, functools.partial(self._lose, sandbox_id))
        sandbox = Sandbox(sandbox_id, order, runner, Network(self._router, sandbox_id, given, runner), self._nats)
        try:
            await sandbox.network.start(lambda detail: sandbox.violations.add("network", detail))
        except BaseException:
            await sandbox.abandon()
            raise
        return sandbox

    async def _enter(self, sandbox: Sandbox, since: float, *, entrypoint: bool = False) -> Entry:
        try:
            if entrypoint:
                await sandbox.start_entrypoint()
            subject = subjects.sandbox(sandbox.order.project, sandbox.id, "*")
            subscription = await bus.serve(self._nats, subject, self._operate)
        except BaseException:
            await sandbox.abandon()
            raise
        entry = self._entries[sandbox.id] = Entry(sandbox.id, sandbox.order, sandbox, subscription, since)
        self._check_idle(entry)
        return entry

    async def _receive(self, request: Receive) -> Received:
        (sandbox_id,), arrivals = request.order.ids, self._traffic.arrivals
        if request.parcel.name not in arrivals.copies:
            if sandbox_id in self._entries or sandbox_id in self._starting:
                raise InfrastructureError("an earlier copy of it is still there")
            arrivals.expect(request)
            self._starting[sandbox_id] = background(self._arrive(sandbox_id, request))
        copy = arrivals.copies[request.parcel.name]
        if (await asyncio.wait([copy], timeout=POLL))[0] and (error := copy.result()):
            raise error
        if sandbox_id not in self._starting:
            raise InfrastructureError("the move is over")
        return Received(keeper=self._id, ready=copy.done())

    async def _arrive(self, sandbox_id: str, request: Receive) -> None:
        try:
            await self._traffic.arrivals.take_in(request)
        finally:
            del self._starting[sandbox_id]
            if entry := self._entries.get(sandbox_id):
                self._check_idle(entry)
            else:
                await self._say_gone(sandbox_id)

    async def _take_in(self, sandbox: Sandbox, since: float) -> None:
        (await self._enter(sandbox, since)).reported = True

    async def _say_gone(self, sandbox_id: str) -> None:
        gone = Gone(keeper=self._id, sandbox=sandbox_id)
        await self._nats.publish(subjects.agent(self._settings.node, "gone"), wire.encode(gone))

    async def _operate(self, message: Msg) -> bus.Reply:
        *_, sandbox_id, verb = message.subject.split(".")
        if not (entry := self._entries.get(sandbox_id)):
            if self._ended.get(sandbox_id) == "lost":
                raise SandboxLost(f"sandbox {sandbox_id} was lost")
            if self._ended.get(sandbox_id) == "moved":
                raise Moving(f"sandbox {sandbox_id} has moved to another node")
            raise NotFound(f"sandbox {sandbox_id} has ended")
        entry.sandbox.require_settled()
        if verb == "usage":
            return self._usage(sandbox_id)
        if verb == "peek":
            return await entry.sandbox.peek()
        if verb != "stop":
            self._check_layers(entry)
            try:
                reply = await entry.sandbox.handle(verb, message.data)
            except InfrastructureError as error:
                if not isinstance(error, Moving | SandboxLost) and self._check_layers(entry):
                    raise SandboxLost(f"sandbox {entry.id} was lost: {error}") from None
                raise
            if verb in ("pause", "lifetime"):
                self._check_idle(entry)
            return reply
        entry.sandbox.accept(Request, message.data)
        await self._end(entry, "stopped")
        return wire.Empty()

    def _check_layers(self, entry: Entry) -> bool:
        """True if it is lost with them."""
        if broken := layer_health.broken(self._settings.node_dir, entry.order.root.layers, entry.since):
            self._lose(entry.id, "the process that served its layers died")
        return broken

    def _check_idle(self, entry: Entry) -> None:
        """A sandbox with a key is a rollout worth keeping, so idling only pauses it."""
        spec, sandbox = entry.order.spec, entry.sandbox
        if entry.timer:
            entry.timer.cancel()
        if entry.ending:
            return
        lifetime, awake = sandbox.lifetime, sandbox.pausing.since is None
        if sandbox.moving:
            left = 1.0
        elif sandbox.pausing.since is not None:
            left = spec.pause_timeout - (time.monotonic() - sandbox.pausing.since)
        else:
            left = lifetime.left(sandbox.pausing) if lifetime else spec.idle_timeout - sandbox.idle_for
        if left > 0:  # no later than it could run out, since a request may resume it meanwhile
            soonest = max(1, lifetime.seconds) if lifetime else spec.idle_timeout
            entry.timer = asyncio.get_running_loop().call_later(min(left, soonest), self._check_idle, entry)
        elif lifetime and awake and not lifetime.pauses:
            self._end(entry, "idle", NotFound(f"sandbox {entry.id} has ended (its lifetime was over)"))
        elif (lifetime or spec.key) and awake and spec.backend != "fncall":
            background(sandbox.pausing.pause())
            entry.timer = asyncio.get_running_loop().call_later(1, self._check_idle, entry)
        else:
            self._end(entry, "idle")

    def _lose(self, sandbox_id: str, cause: str) -> None:
        if entry := self._entries.get(sandbox_id):
            self._end(entry, "lost", SandboxLost(f"sandbox {entry.id} was lost: {cause}"))

    def _end(self, entry: Entry, ending: Ending, error: Error | None = None) -> asyncio.Task[None]:
        problem = wire.Problem.of(error) if error else None
        report = entry.order.answer(events.Ended, [entry.id], ending=ending, problem=problem)
        return self._part_with(entry, error or NotFound(f"sandbox {entry.id} has ended ({ending})"), report)

    def _leave(self, report: events.Moved) -> asyncio.Task[None]:
        entry = self._entries[report.ids[0]]
        return self._part_with(entry, Moving(f"sandbox {entry.id} has moved to another node"), report)

    def _part_with(self, entry: Entry, answer: Error, report: events.Report) -> asyncio.Task[None]:
        if not entry.ending:
            if entry.timer:
                entry.timer.cancel()
            entry.sandbox.refuse(answer)
            entry.ending = background(self._take_apart(entry, report))
        return entry.ending

    async def _take_apart(self, entry: Entry, report: events.Report) -> None:
        try:
            await entry.sandbox.close()
        finally:
            report.at = time.time()
            await append(self._nats, report)
            del self._entries[entry.id]
            self._ended[entry.id] = report.ending if isinstance(report, events.Ended) else "moved"
            if len(self._ended) > REMEMBERED:
                del self._ended[next(iter(self._ended))]
            background(entry.subscription.unsubscribe())
            if isinstance(report, events.Moved):
                await self._say_gone(entry.id)

    async def tidy(self) -> None:
        while True:
            await asyncio.sleep(TIDY_INTERVAL)
            entries = self._entries.values()
            if entries and self._check_layers(min(entries, key=lambda entry: entry.since)):
                for entry in entries:
                    self._check_layers(entry)
            if time.monotonic() - self._last_start > TIDY_INTERVAL and not self._starting:
                await self.runtime.tidy()


@asynccontextmanager
async def serve(keeper_id: int, directory: Path, settings: Settings) -> AsyncIterator[None]:
    """When this process ends the kernel kills its sandboxes, and whoever started it clears their remains."""
    nats = await bus.connect(settings)
    keeper = Keeper(settings, nats, keeper_id, directory)
    await keeper.runtime.warm_up()
    await bus.serve(nats, subjects.keeper(settings.node, keeper_id, "*"), keeper.handle)
    await nats.flush()
    background(keeper.tidy())
    background(Relief(settings, keeper.runtime, keeper.sandboxes).run())
    yield
