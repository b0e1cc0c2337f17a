"""What clients ask lifecycle: `wait`, `cancel`, `get`, `list` and `stop`."""

import heapq
from collections.abc import Callable, Iterable, Sequence
from weakref import WeakValueDictionary

from dsec_common.changes import Changes
from dsec_lifecycle.admission import Admission
from dsec_lifecycle.journal import Journal
from dsec_lifecycle.scheduler import Scheduler
from dsec_schemas import events, subjects, wire
from dsec_schemas.errors import NotFound
from dsec_schemas.images import Mount
from dsec_schemas.sandboxes import (
    LONG_POLL,
    NOT_YET_READ,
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
    shard_of,
)
from dsec_schemas.state import Batch, Sandbox

UNREAD = Outcomes(items=[], waiting_for=NOT_YET_READ)


class Located(wire.Message):
    shard: int | None = None


class Queries:
    """The answers from this replica's shards. `routing` sees to the others."""

    def __init__(self, journal: Journal, scheduler: Scheduler, admission: Admission) -> None:
        self._journal, self._scheduler, self._admission = journal, scheduler, admission
        self._state = journal.state
        self._watched: WeakValueDictionary[tuple[str, str], Changes] = WeakValueDictionary()
        journal.observers.append(self._announce)
        journal.mourners.append(self._announce_all)

    def _announce_all(self) -> None:
        for changes in list(self._watched.values()):
            changes.announce()

    def _announce(self, event: events.AnyEvent) -> None:
        batch = self._state.batches.get(event.batch)
        for request in [event.request] if isinstance(event, events.Rejected) else batch.requests if batch else ():
            if changes := self._watched.get((event.project, request)):
                changes.announce()

    async def _until(self, project: str, request: str, condition: Callable[[], object]) -> None:
        await self._watched.setdefault((project, request), Changes()).until(condition, LONG_POLL)

    async def wait(self, project: str, data: bytes, shard: int | None) -> Outcomes:
        """Without a `shard`, the request may come to any, and this replica has them all."""
        wait = wire.decode(Wait, data)

        def answered() -> bool:
            batch = self._state.requests.get((project, wait.request))
            if not isinstance(batch, Batch):
                return batch is not None or not self._journal.owns(shard)
            return wait.after >= len(batch.sandboxes) or batch.sandboxes[wait.after].settled

        await self._until(project, wait.request, answered)
        failed = True
        try:
            outcomes = self._outcomes(project, wait)
            failed = any(item.problem for item in outcomes.items)
            return outcomes
        finally:
            if failed:  # were that decision not stored, the next owner would start what the caller has given up
                await self._journal.flush(shard)

    def _outcomes(self, project: str, wait: Wait) -> Outcomes:
        if not (batch := self._state.requests.get((project, wait.request))):
            return UNREAD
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

    async def locate(self, project: str, data: bytes) -> Located:
        known = self._state.requests.get((project, wire.decode(Wait, data).request))
        return Located(shard=shard_of(known.id if isinstance(known, Batch) else known.batch) if known else None)

    async def cancel(self, project: str, data: bytes, shard: int) -> wire.Empty:
        cancel = wire.decode(Cancel, data)
        await self._admission.reject(project, cancel.request, shard, NotFound("the request was cancelled"))
        batch = self._state.requests.get((project, cancel.request))
        if isinstance(batch, Batch) and len(batch.requests) == 1:  # else another caller has the same key
            await self._end(batch, batch.sandboxes[cancel.after :])
        return wire.Empty()

    async def stop(self, project: str, data: bytes, _: int) -> wire.Empty:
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
        await self._journal.catch_up(shard_of(batch.id))

    def _find(self, project: str, sandbox_id: str) -> Sandbox:
        sandbox = self._state.sandboxes.get(sandbox_id)
        if not sandbox or project not in (sandbox.batch.project, subjects.SYSTEM):
            raise NotFound(f"there is no sandbox {sandbox_id}")
        return sandbox

    async def get(self, project: str, data: bytes, shard: int) -> Info:
        request = wire.decode(Get, data)
        await self._journal.catch_up(shard)
        info = self._info(sandbox := self._find(project, request.id))
        info.root = sandbox.batch.root
        return info

    async def listing(self, project: str, data: bytes) -> Listing:
        request = wire.decode(List, data)
        await self._journal.catch_up()
        matches = (
            (position, sandbox)
            for sandbox in self._state.live.values()
            if sandbox.batch.project == project
            and sandbox.batch.spec.backend != "fncall"
            and request.job in (None, sandbox.batch.spec.job)
            and request.labels.items() <= sandbox.batch.spec.labels.items()
            and (position := _position(sandbox.batch.created_at, sandbox.id)) > (request.after or "")
        )
        return _page(self._info(sandbox) for _, sandbox in heapq.nsmallest(PAGE, matches))

    async def layers(self, project: str, _: bytes) -> Mount:
        await self._journal.catch_up()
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


def _position(created_at: float, sandbox_id: str) -> str:
    """Sorts by age, and still means something once the sandbox is gone."""
    batch, _, number = sandbox_id.partition("-")
    return f"{created_at:017.6f} {batch} {number:>5}"


def _page(infos: Iterable[Info], rest: str | None = None) -> Listing:
    items, size = [], 0
    for info in infos:
        items.append(info)
        size += len(wire.encode(info))
        if len(items) == PAGE or size > wire.CHUNK // 2:
            return Listing(items=items, next=_position(info.created_at, info.id))
    return Listing(items=items, next=rest)


def merge_listings(parts: Sequence[Listing]) -> Listing:
    """It ends where the first part does that has more."""
    rest = min((part.next for part in parts if part.next), default=None)
    infos = {_position(info.created_at, info.id): info for part in parts for info in part.items}
    return _page((infos[position] for position in sorted(infos) if not rest or position <= rest), rest)


def _outcome(sandbox: Sandbox) -> Outcome:
    if sandbox.started_at is not None:
        return Outcome(id=sandbox.id)
    stopped = NotFound(f"sandbox {sandbox.id} was stopped before it started")
    return Outcome(id=sandbox.id, problem=sandbox.problem or wire.Problem.of(stopped))
