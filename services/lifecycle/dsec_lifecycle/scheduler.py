"""The queue: from an admitted request to an order for a node.

Sandboxes wait in one line for each project, job and kind of node needed. The lines take turns, so a
burst holds up nobody else, and neither does a request for a scarce kind of node.
A line at its project's quota is passed over.
"""

import asyncio
import contextlib
import itertools
import operator
import random
import time
from collections import deque
from collections.abc import Awaitable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from nats.aio.client import Client

from dsec_common import bus
from dsec_common.service import background
from dsec_lifecycle.holdings import UNKNOWN, Holdings
from dsec_lifecycle.journal import Journal
from dsec_lifecycle.parents import Parent, Parents
from dsec_lifecycle.roots import Roots
from dsec_schemas import events, subjects, wire
from dsec_schemas.errors import Error, InfrastructureError, InvalidRequest, NotFound, QuotaExceeded
from dsec_schemas.images import Resolve, Root, pinned
from dsec_schemas.nodes import Ask, Place, Placed, Placements
from dsec_schemas.projects import Table
from dsec_schemas.quotas import Budget
from dsec_schemas.sandboxes import TURN, Ending
from dsec_schemas.state import Batch, Sandbox, State

FIRST_TURN, ROUND = 32, 256
"""The sandboxes in a line's first turn, and the groups from all lines that fill a request to placement."""

LONGEST_TURN, FULL_ROUND = 2048, 1024
"""Turns grow while there is room, so an order names several even on many nodes. So many sandboxes fill a request."""

_ORDER = operator.attrgetter("batch", "attempt")
"""What the sandboxes in one order have in common."""
RETRY_PAUSE = 0.05
HEAD_START = 0.1
"""Other replicas learn of freed quota only by asking. Without this wait, their lines would never get any."""


@dataclass(slots=True, eq=False)
class Waiting:
    """A batch that has sandboxes yet to start."""

    batch: Batch
    reason: str = "its image"
    root: Root | None = None
    parent: Parent | None = None
    settled: int = 0
    """How many, from the first, have started or ended."""


@dataclass(slots=True, eq=False)
class Line:
    sandboxes: deque[Sandbox] = field(default_factory=deque)
    reason: str = TURN
    turn: int = FIRST_TURN
    at_quota: bool = False
    stuck: bool = False
    """Its last turn found no node, so it keeps no quota from the lines behind it."""


def _line_key(batch: Batch) -> Hashable:
    spec = batch.spec
    return (
        batch.project,
        batch.over_quota,
        spec.job,
        spec.backend,
        spec.cpu,
        spec.memory,
        spec.disk,
        spec.pids,
        spec.origin and (spec.origin.sandbox, spec.origin.grader),
        *spec.node_labels.items(),
    )


def _adds_layers(batch: Batch) -> bool:
    return bool(batch.spec.origin and batch.spec.origin.grader and batch.spec.layers)


def _on_top(below: Root, whole: Root, added: list[str]) -> Root:
    """A grader's root: exactly its parent's layers, and then the new ones."""
    for name in added:
        if whole.digests[name] in below.digests.values():
            raise InvalidRequest(f"the sandbox already has the layer {name}, so that cannot be laid over its changes")
    layers = below.layers + [digest for digest in whole.layers if digest not in below.layers]
    return Root(
        layers=layers, config=below.config, digests=below.digests | {name: whole.digests[name] for name in added}
    )


class Scheduler:
    def __init__(
        self, nats: Client, journal: Journal, table: Table, holdings: Holdings, parents: Parents, roots: Roots
    ) -> None:
        self._holdings, self._parents, self._roots = holdings, parents, roots
        self._nats, self._journal, self._table = nats, journal, table
        self.waiting: dict[str, Waiting] = {}
        self._lines: dict[Hashable, Line] = {}
        self._imports: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()
        self.wake = asyncio.Event()
        self._held_back = False
        """Whether a line waits for some sandbox to give up its part of a quota."""
        journal.observers.append(self._observe)
        journal.heirs.append(self._inherit)

    def _inherit(self, state: State) -> None:
        for batch in dict.fromkeys(sandbox.batch for sandbox in state.live.values() if sandbox.started_at is None):
            self.add(batch)
        # The order may have crossed a move, which the last owner had no time to see.
        self._write(events.Stopping, (sandbox for sandbox in state.live.values() if sandbox.phase == "stopping"))

    def room_appeared(self) -> None:
        if any(not line.at_quota for line in self._lines.values()):
            self.wake.set()

    def _observe(self, event: events.AnyEvent) -> None:
        if self._held_back and isinstance(event, events.Ended | events.Closed):
            self._held_back = False
            delay = 0 if self._journal.owns(None) else random.uniform(0, HEAD_START)
            asyncio.get_running_loop().call_later(delay, self.wake.set)

    def add(self, batch: Batch, admitted: Awaitable[object] | None = None, parent: Parent | None = None) -> None:
        waiting = self.waiting[batch.id] = Waiting(batch, root=batch.root, parent=parent)
        background(self._prepare(waiting, admitted), vital=True)

    async def _prepare(self, waiting: Waiting, admitted: Awaitable[object] | None) -> None:
        batch = waiting.batch
        try:
            if batch.spec.origin:
                await self._find_parent(waiting, batch.spec.origin.sandbox)
            while not waiting.root and batch.live:
                await self._resolve(waiting)
        except Error as error:
            self.close(batch.sandboxes, "failed", error)
            return
        if admitted:
            await admitted
        self._line(batch).sandboxes.extend(batch.sandboxes)
        self.wake.set()

    async def _find_parent(self, waiting: Waiting, sandbox_id: str) -> None:
        while not waiting.parent and waiting.batch.live:
            try:
                waiting.parent = await self._parents.find(waiting.batch.project, sandbox_id)
            except NotFound:  # its record has gone, which need not fail those of the batch that have a node
                return
            except bus.Away:
                await asyncio.sleep(RETRY_PAUSE)
        if waiting.parent and not _adds_layers(waiting.batch):
            waiting.root = waiting.parent.root

    async def _resolve(self, waiting: Waiting) -> None:
        spec, project = waiting.batch.spec, waiting.batch.project
        request, parent = Resolve(image=spec.image, layers=spec.layers), waiting.parent
        if below := parent.root if parent else None:
            base, *others = (pinned(name, digest) for name, digest in below.digests.items())
            request = Resolve(image=base, layers=[*others, *spec.layers])
        # While an image is being built, the requests for it ask one at a time.
        key = (project, spec.image, *spec.layers)
        async with (
            contextlib.nullcontext() if waiting.reason == "its image" else self._imports.setdefault(key, asyncio.Lock())
        ):
            try:
                reply = await self._roots.resolve(project, request)
                waiting.root = _on_top(below, reply.root, spec.layers) if below and reply.root else reply.root
                waiting.reason = reply.waiting_for or "its image to be built"
            except bus.Unanswered:
                waiting.reason = "imagefs to answer"
                await asyncio.sleep(RETRY_PAUSE)

    def _line(self, batch: Batch) -> Line:
        key = _line_key(batch)
        return self._lines.get(key) or self._lines.setdefault(key, Line())

    def requeue(self, sandbox: Sandbox) -> None:
        self._line(sandbox.batch).sandboxes.appendleft(sandbox)
        asyncio.get_running_loop().call_later(RETRY_PAUSE, self.wake.set)

    def root(self, batch: Batch) -> Root | None:
        return batch.root or (waiting.root if (waiting := self.waiting.get(batch.id)) else None)

    def reason(self, sandbox: Sandbox) -> str | None:
        """What it is waiting for."""
        if sandbox.phase == "starting":
            return f"node {sandbox.node} to start it"
        if sandbox.phase != "queued" or not (waiting := self.waiting.get(sandbox.batch.id)):
            return None
        line = self._lines.get(_line_key(sandbox.batch))
        refusal = f"; node {sandbox.node} refused it: {sandbox.refusal}" if sandbox.refusal else ""
        return (line.reason if line and waiting.root else waiting.reason) + refusal

    async def run(self) -> None:
        while True:
            await self.wake.wait()
            self.wake.clear()
            unasked = len(self._lines)
            while unasked > 0 and self._lines:  # until every line has had a turn that brought nothing
                async with self._holdings.turn(line.sandboxes[0].batch.project for line in self._next_lines()):
                    asked, placed = await self._round()
                unasked = len(self._lines) if placed else unasked - asked

    def _next_lines(self) -> Iterator[Line]:
        return (line for line in itertools.islice(self._lines.values(), ROUND) if line.sandboxes)

    async def _round(self) -> tuple[int, bool]:
        """Give the first lines a turn. Returns how many, and whether any sandbox left them."""
        groups: list[tuple[Line, list[Sandbox]]] = []
        asked, taken, present, planned = 0, 0, self._holdings.budget(), self._holdings.budget()
        for key, line in list(itertools.islice(self._lines.items(), ROUND)):
            if len(groups) >= ROUND or taken >= FULL_ROUND:
                break
            asked += 1
            while line.sandboxes and line.sandboxes[0].phase != "queued":
                line.sandboxes.popleft()
            if not line.sandboxes:
                del self._lines[key]
                continue
            head = self._head(line, present, planned)
            if not head and len(self._lines) > ROUND:
                self._lines[key] = self._lines.pop(key)
            groups += [(line, group) for group in itertools.islice(self._alike(head), ROUND)]
            taken += len(head)
        if not groups:
            return asked, False
        roots = [self.root(group[0].batch) for _, group in groups]
        asks = [self._ask(group, root) for (_, group), root in zip(groups, roots, strict=True) if root]
        request = Place(asks=asks, reserved=self._table.reserved)
        try:
            answers = (await bus.ask(self._nats, subjects.place(subjects.SYSTEM), request, Placements, 2)).answers
        except InfrastructureError:
            answers = [Placed(waiting_for="placement to answer")] * len(groups)
            asyncio.get_running_loop().call_later(RETRY_PAUSE, self.wake.set)
        served, budget = [], self._holdings.budget()
        for (line, group), root, answer in zip(groups, roots, answers, strict=True):
            assert root
            line.reason, line.stuck = answer.waiting_for or TURN, not answer.shares
            line.turn = FIRST_TURN if answer.waiting_for else min(line.turn + len(group), LONGEST_TURN)
            if answer.shares or answer.never:
                self._assign(group, root, answer, budget)
                served.append(_line_key(group[0].batch))
        # Those that got nothing stay in front, unless that would hide the lines behind them.
        for key in (
            served if served or asked >= len(self._lines) else [_line_key(group[0].batch) for _, group in groups]
        ):
            self._lines[key] = self._lines.pop(key)
        return asked, bool(served)

    def _alike(self, head: list[Sandbox]) -> Iterator[list[Sandbox]]:
        """Neighbours in a line that placement can take as one, even if they came in requests of their own."""
        runs = (list(run) for _, run in itertools.groupby(head, _ORDER))
        for _, same in itertools.groupby(
            runs, lambda run: (self.root(run[0].batch), run[0].attempt, run[0].batch.spec.avoid_nodes)
        ):
            yield list(itertools.chain.from_iterable(same))

    def _head(self, line: Line, present: Budget, planned: Budget) -> list[Sandbox]:
        """The sandboxes for a line's turn: as many as the quota leaves, after the lines before it."""
        batch = line.sandboxes[0].batch
        room = planned.room(batch.project, batch.spec)
        if room is UNKNOWN:
            asyncio.get_running_loop().call_later(RETRY_PAUSE, self.wake.set)
            return []
        line.at_quota = not room.fits
        if line.at_quota:
            line.reason, self._held_back = room.bound, True
            if batch.over_quota == "raise" and not present.room(batch.project, batch.spec).fits:
                refused = {sandbox.id: sandbox for sandbox in line.sandboxes if sandbox.phase == "queued"}
                self.close(refused.values(), "failed", QuotaExceeded(f"there is no room in {room.bound}"))
            return []
        first = itertools.islice(line.sandboxes, int(min(line.turn, room.fits)))
        head = {sandbox.id: sandbox for sandbox in first if sandbox.phase == "queued"}
        if not line.stuck:
            planned.take(batch.project, batch.spec, len(head))
        return list(head.values())

    def _assign(self, group: list[Sandbox], root: Root, answer: Placed, budget: Budget) -> None:
        if answer.never:
            return self.close(group, "failed", InvalidRequest(answer.never))
        project, spec = group[0].batch.project, group[0].batch.spec
        queued = (sandbox for sandbox in group if sandbox.phase == "queued")
        for share in answer.shares:
            chosen = list(itertools.islice(queued, int(min(share.count, budget.room(project, spec).fits))))
            budget.take(project, spec, len(chosen))
            for (batch, attempt), some in itertools.groupby(chosen, _ORDER):
                order = events.Assigned(
                    project=project,
                    batch=batch.id,
                    node=share.node,
                    ids=[sandbox.id for sandbox in some],
                    spec=batch.spec,
                    root=root,
                    attempt=attempt + 1,
                    ticket=share.ticket,
                    why=share.why,
                )
                try:
                    self._journal.write(order)
                except InvalidRequest as error:
                    self.close(
                        batch.sandboxes, "failed", InvalidRequest(f"the request and the image's config: {error}")
                    )
        return None

    def stop(self, sandboxes: Iterable[Sandbox]) -> None:
        sandboxes = list(sandboxes)
        self.close((sandbox for sandbox in sandboxes if sandbox.phase == "queued"), "stopped")
        self._write(
            events.Stopping, (sandbox for sandbox in sandboxes if sandbox.phase in ("starting", "running", "paused"))
        )

    def close(self, sandboxes: Iterable[Sandbox], ending: Ending, error: Error | None = None) -> None:
        problem = wire.Problem.of(error) if error else None
        live = (sandbox for sandbox in sandboxes if sandbox.phase != "ended")
        self._write(events.Closed, live, ending=ending, problem=problem)

    def _write(
        self, kind: type[events.Stopping | events.Closed], sandboxes: Iterable[Sandbox], **fields: object
    ) -> None:
        groups: dict[tuple[Batch, str], list[str]] = {}
        for sandbox in sandboxes:
            groups.setdefault((sandbox.batch, sandbox.node or subjects.NO_NODE), []).append(sandbox.id)
        for (batch, node), ids in groups.items():
            for first in range(0, len(ids), events.MOST_IDS):
                about = {
                    "project": batch.project,
                    "batch": batch.id,
                    "node": node,
                    "ids": ids[first : first + events.MOST_IDS],
                }
                self._journal.write(kind.model_validate(about | fields))

    def expire(self) -> None:
        """End what has waited past its deadline, and forget the batches that wait no more."""
        now = time.time()
        if self._lines:  # a sandbox of another replica may have given up its part of a quota
            self.wake.set()
        for waiting in list(self.waiting.values()):
            batch = waiting.batch
            while waiting.settled < len(batch.sandboxes) and batch.sandboxes[waiting.settled].settled:
                waiting.settled += 1
            if waiting.settled == len(batch.sandboxes):
                del self.waiting[batch.id]
            elif now > batch.deadline:
                late = [sandbox for sandbox in batch.sandboxes if not sandbox.settled]
                waited = f"{batch.deadline - batch.created_at:.0f} s"
                line = self._lines.get(_line_key(batch))
                kind = QuotaExceeded if line and line.at_quota and waiting.root else InfrastructureError
                self.close(late, "failed", kind(f"create waited {waited} for {self.reason(late[0])}"))

    def _ask(self, group: list[Sandbox], root: Root) -> Ask:
        spec, waiting = group[0].batch.spec, self.waiting.get(group[0].batch.id)
        return Ask(
            count=len(group),
            backend=spec.backend,
            limits=spec.limits(),
            node_labels=spec.node_labels,
            layers=[digest[:16] for digest in root.layers[-8:]],
            node=self._parents.node(waiting.parent) if waiting and waiting.parent else None,
            grader=spec.is_grader,
            avoid=[*{sandbox.node for sandbox in group if sandbox.node}, *spec.avoid_nodes],
            projects=self._table.lineage(group[0].batch.project) if self._table.reserved else [],
        )
