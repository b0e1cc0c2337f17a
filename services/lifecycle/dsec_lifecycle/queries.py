"""What clients ask lifecycle: `wait`, `cancel`, `get`, `list`, `stop`, and the logs."""

import heapq
from collections.abc import Awaitable, Callable
from weakref import WeakValueDictionary

from nats.aio.msg import Msg

from dsec_common.bus import Reply
from dsec_common.changes import Changes
from dsec_lifecycle.admission import Admission
from dsec_lifecycle.history import read_blob, read_events, read_steps
from dsec_lifecycle.journal import Journal
from dsec_lifecycle.overview import Overviews
from dsec_lifecycle.scheduler import Scheduler
from dsec_lifecycle.survey import survey
from dsec_lifecycle.upkeep import Upkeep
from dsec_schemas import events, subjects, wire
from dsec_schemas.errors import InvalidRequest, NotFound
from dsec_schemas.images import Mount
from dsec_schemas.sandboxes import (
    LONG_POLL,
    PAGE,
    Cancel,
    Get,
    Info,
    List,
    Listing,
    Outcome,
    Outcomes,
    Stop,
    Wait,
)
from dsec_schemas.state import Batch, Sandbox
from dsec_schemas.trajectories import ReadSteps
from dsec_schemas.usage import Survey


class Queries:
    def __init__(self, journal: Journal, scheduler: Scheduler, admission: Admission, upkeep: Upkeep) -> None:
        self._journal, self._scheduler, self._admission = journal, scheduler, admission
        self._state = journal.state
        self._watched: WeakValueDictionary[tuple[str, str], Changes] = WeakValueDictionary()
        journal.observers.append(self._announce)
        self.overviews = Overviews(journal.state, scheduler.reason, upkeep.beats)
        self._verbs: dict[str, Callable[[str, bytes], Awaitable[Reply]]] = {
            "wait": self._wait,
            "cancel": self._cancel,
            "get": self._get,
            "list": self._list,
            "stop": self._stop,
            "layers": self._layers,
            "overview": self.overviews.count,
            "members": self.overviews.members,
            "top": lambda project, data: survey(
                journal.bus, upkeep.beats, Survey(job=wire.decode(Survey, data).job, project=project)
            ),
            "trajectory": lambda project, data: read_steps(journal, project, wire.decode(ReadSteps, data)),
            "blob": lambda project, data: read_blob(journal, project, wire.decode(ReadSteps, data)),
            "events": lambda project, data: read_events(journal, project, wire.decode(events.ReadEvents, data)),
        }

    async def handle(self, message: Msg) -> Reply:
        verb = message.subject.rpartition(".")[2]
        if verb not in self._verbs:
            raise InvalidRequest(f"lifecycle has no request {verb!r}; it has {', '.join(self._verbs)}")
        return await self._verbs[verb](subjects.project_of(message.subject), message.data)

    def _announce(self, event: events.AnyEvent) -> None:
        batch = self._state.batches.get(event.batch)
        for request in [event.request] if isinstance(event, events.Rejected) else batch.requests if batch else ():
            if changes := self._watched.get((event.project, request)):
                changes.announce()

    async def _until(self, project: str, request: str, condition: Callable[[], object]) -> None:
        await self._watched.setdefault((project, request), Changes()).until(condition, LONG_POLL)

    async def _wait(self, project: str, data: bytes) -> Outcomes:
        wait = wire.decode(Wait, data)

        def answered() -> bool:
            batch = self._state.requests.get((project, wait.request))
            if not isinstance(batch, Batch):
                return batch is not None
            return wait.after >= len(batch.sandboxes) or batch.sandboxes[wait.after].settled

        await self._until(project, wait.request, answered)
        batch = self._state.requests.get((project, wait.request))
        if batch is None:
            return Outcomes(items=[], waiting_for="lifecycle to read the request")
        if not isinstance(batch, Batch):
            raise batch.problem.exception()
        items: list[Outcome] = []
        size = 0
        for sandbox in batch.sandboxes[wait.after : wait.after + PAGE]:
            if not sandbox.settled:
                return Outcomes(items=items, waiting_for=None if items else self._scheduler.reason(sandbox))
            items.append(_outcome(sandbox))
            items[-1].joined = wait.request != batch.requests[0] or None
            if (size := size + (len(problem.message) if (problem := items[-1].problem) else 0)) > wire.CHUNK // 8:
                break
        return Outcomes(items=items)

    async def _cancel(self, project: str, data: bytes) -> wire.Empty:
        cancel = wire.decode(Cancel, data)
        await self._admission.reject(project, cancel.request, NotFound("the request was cancelled"))
        batch = self._state.requests[project, cancel.request]
        if isinstance(batch, Batch) and len(batch.requests) == 1:  # else another caller has the same key
            await self._end(batch, batch.sandboxes[cancel.after :])
        return wire.Empty()

    async def _stop(self, project: str, data: bytes) -> wire.Empty:
        sandbox = self._find(project, wire.decode(Stop, data).id)
        await self._end(sandbox.batch, [sandbox])
        return wire.Empty()

    async def _end(self, batch: Batch, sandboxes: list[Sandbox]) -> None:
        """Waits a while for them to end. On a silent node that takes until the node counts as lost."""
        self._scheduler.stop(sandboxes)

        def ended() -> bool:
            while sandboxes and sandboxes[-1].phase == "ended":
                sandboxes.pop()
            return not sandboxes

        await self._until(batch.project, batch.requests[0], ended)
        await self._journal.catch_up()

    def _find(self, project: str, sandbox_id: str) -> Sandbox:
        sandbox = self._state.sandboxes.get(sandbox_id)
        if not sandbox or project not in (sandbox.batch.project, subjects.SYSTEM):
            raise NotFound(f"there is no sandbox {sandbox_id}")
        return sandbox

    async def _get(self, project: str, data: bytes) -> Info:
        request = wire.decode(Get, data)
        await self._journal.catch_up()
        info = self._info(sandbox := self._find(project, request.id))
        info.root = sandbox.batch.root
        return info

    async def _list(self, project: str, data: bytes) -> Listing:
        request = wire.decode(List, data)
        await self._journal.catch_up()
        matches = (
            (position, sandbox)
            for sandbox in self._state.live.values()
            if sandbox.batch.project == project
            and sandbox.batch.spec.backend != "fncall"
            and request.job in (None, sandbox.batch.spec.job)
            and request.labels.items() <= sandbox.batch.spec.labels.items()
            and (position := _position(sandbox)) > (request.after or "")
        )
        items, size = [], 0
        for position, sandbox in heapq.nsmallest(PAGE, matches):
            items.append(self._info(sandbox))
            size += len(wire.encode(items[-1]))
            if len(items) == PAGE or size > wire.CHUNK // 2:
                return Listing(items=items, next=position)
        return Listing(items=items)

    async def _layers(self, project: str, _: bytes) -> Mount:
        batches = {sandbox.batch for sandbox in self._state.live.values()}
        roots = [self._scheduler.root(batch) for batch in batches if project in (batch.project, subjects.SYSTEM)]
        return Mount(layers=list({digest for root in roots if root for digest in root.layers}))

    def _info(self, sandbox: Sandbox) -> Info:
        spec, root, waiting_for = sandbox.batch.spec, sandbox.batch.root, self._scheduler.reason(sandbox)
        return Info(
            id=sandbox.id,
            scope=sandbox.batch.project,
            state=sandbox.phase,
            image=spec.image,
            layers=spec.layers,
            digests=root.digests if root else {},
            parent=spec.origin and spec.origin.sandbox,
            backend=spec.backend,
            qos=spec.qos,
            limits=spec.limits(),
            labels=spec.labels,
            job=spec.job,
            key=spec.key,
            node=sandbox.placed_on,
            created_at=sandbox.batch.created_at,
            started_at=sandbox.started_at,
            ended_at=sandbox.ended_at,
            ending=sandbox.ending,
            detail=sandbox.problem.message if sandbox.problem else waiting_for and f"waiting for {waiting_for}",
        )


def _position(sandbox: Sandbox) -> str:
    """Sorts by age, and still means something once the sandbox is gone."""
    return f"{sandbox.batch.created_at:017.6f} {sandbox.batch.id} {sandbox.id.partition('-')[2]:>5}"


def _outcome(sandbox: Sandbox) -> Outcome:
    if sandbox.started_at is not None:
        return Outcome(id=sandbox.id)
    stopped = NotFound(f"sandbox {sandbox.id} was stopped before it started")
    return Outcome(id=sandbox.id, problem=sandbox.problem or wire.Problem.of(stopped))
