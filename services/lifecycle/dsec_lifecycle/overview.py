"""`lifecycle.overview` and `lifecycle.members`.

Nothing is counted until somebody asks, so a create pays nothing for this. Then the records are walked, one walk at a
time and in slices, between which lifecycle does its real work.
"""

import asyncio
import functools
import itertools
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Hashable, Mapping, Sequence
from weakref import WeakValueDictionary

from nats.aio.msg import Msg

from dsec_schemas import overview, wire
from dsec_schemas.nodes import Heartbeat
from dsec_schemas.overview import AskMembers, AskOverview, CacheReads, Member, Members, Overview, Sample
from dsec_schemas.sandboxes import TURN, Spec
from dsec_schemas.state import Batch, Sandbox, State

SLICE, REST = 2000, 0.001
REUSE = 0.05
"""Counts are given again for this many seconds for each slice, which bounds what viewers can cost."""
SAMPLE_STEP = 5

Kind = tuple[bool, str, tuple[str, ...], bool | None]
"""All that a sandbox's tags depend on."""
Reason = Callable[[Sandbox], str | None]

_RANKS: dict[overview.Order, Callable[[Sandbox, float, float], float]] = {
    "newest": lambda _, created, now: -created,
    "oldest": lambda _, created, now: created,
    "slowest_start": lambda sandbox, created, now: created - (sandbox.started_at or sandbox.ended_at or now),
    "longest_life": lambda sandbox, _, now: sandbox.started_at - (sandbox.ended_at or now) if sandbox.started_at else 0,
}


@functools.lru_cache(4096)
def _tags(grader: bool, state: str, violations: tuple[str, ...], passed: bool | None) -> tuple[str, ...]:
    tags = [state, "grader" if grader else "episode"]
    if passed is not None:
        tags.append("passed" if passed else "not_passed")
    if violations:
        tags += ["violations", *(kind for kind in violations if kind != "more"), *["suspect"] * bool(passed)]
    return tuple(tags)


def _finds(search: str, spec: Spec) -> bool:
    texts = [spec.key or "", spec.image, *spec.layers, *(f"{name}={value}" for name, value in spec.labels.items())]
    return search in "\0".join(texts).casefold() or bool(spec.origin and search == spec.origin.sandbox)


async def _walk(state: State, project: str, job: str | None) -> AsyncIterator[list[tuple[Batch, list[Sandbox]]]]:
    """In slices. A pool of function calls is nobody's sandbox, so it is left out."""
    pieces, work = [], 0
    for batch in list(state.batches.values()):
        wanted = batch.project == project and job in (None, batch.spec.job or "") and batch.spec.backend != "fncall"
        sandboxes = batch.sandboxes if wanted else []
        for first in range(0, len(sandboxes) or 1, SLICE):
            if piece := sandboxes[first : first + SLICE]:
                pieces.append((batch, piece))
            if (work := work + 1 + len(piece)) >= SLICE:
                yield pieces
                pieces, work = [], 0
                await asyncio.sleep(REST)
    yield pieces


class _Tally:
    """Sandboxes are counted by kind, and only each kind is turned into tags."""

    def __init__(self, window: int, reason: Reason) -> None:
        self._reason, self._now, self._step = reason, time.time(), window // overview.BINS
        self._since = (self._now // self._step - overview.BINS + 1) * self._step
        self._kinds: defaultdict[str, defaultdict[Kind, int]] = defaultdict(lambda: defaultdict(int))
        self._last: dict[str, float] = {}
        self._latency: defaultdict[float, defaultdict[int, int]] = defaultdict(lambda: defaultdict(int))
        self._asked, self._ended, self._given_up = (defaultdict[float, int](int) for _ in range(3))
        self._waiting, self._causes = Counter[str](), Counter[str]()

    def add(self, batch: Batch, sandboxes: Sequence[Sandbox]) -> None:
        job, grader, created = batch.spec.job or "", batch.spec.is_grader, batch.created_at
        step, since, kinds = self._step, self._since, self._kinds[job]
        self._last[job] = max(created, self._last.get(job, 0))
        if created >= since:
            self._asked[created // step] += len(sandboxes)
        reason = None
        for sandbox in sandboxes:
            kinds[grader, sandbox.ending or sandbox.phase, sandbox.violations, sandbox.passed] += 1
            started, ended = sandbox.started_at, sandbox.ended_at
            if started and started >= since:
                self._latency[started // step][overview.bucket_of(started - created)] += 1
            if ended:
                if ended >= since:
                    (self._ended if started else self._given_up)[ended // step] += 1
                if sandbox.problem:
                    cause = sandbox.problem.message.replace(f" {sandbox.id}", "")[:300]
                    self._causes[f"{sandbox.ending}: {cause}"] += 1
            elif sandbox.phase == "queued":
                reason = reason or (self._reason(sandbox) or TURN)[:300]
                self._waiting[reason] += 1
            elif sandbox.phase == "starting":
                self._waiting["a node to start it"] += 1

    def result(self) -> Overview:
        whole = Overview.model_validate(
            {"at": self._now, "step": self._step, "waiting": self._waiting, "causes": self._causes}
            | {"asked": self._asked, "latency": self._latency, "ended": self._ended, "given_up": self._given_up}
        )
        for name, kinds in self._kinds.items():
            job = whole.jobs[name] = overview.JobCounts(last=self._last[name])
            for kind, count in kinds.items():
                overview.add(job.tags, dict.fromkeys(_tags(*kind), count))
            overview.add(whole.tags, job.tags)
        return whole.trim()


class Overviews:
    def __init__(self, state: State, reason: Reason, beats: Mapping[str, Heartbeat]) -> None:
        self._state, self._reason, self._beats = state, reason, beats
        self._walking = asyncio.Lock()
        self._lines: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        """A project waits for `_walking` with one request at a time, so projects take turns."""
        self._made: dict[Hashable, tuple[float, Overview]] = {}
        self._samples: dict[int, Sample] = {}

    async def count(self, project: str, data: bytes) -> Overview:
        request = wire.decode(AskOverview, data)
        key = project, request.job, request.window
        async with self._lines.setdefault(project, asyncio.Lock()), self._walking:
            began = time.monotonic()
            self._made = {key: made for key, made in self._made.items() if made[0] > began}
            if key not in self._made:
                tally, size = _Tally(request.window, self._reason), 0
                async for pieces in _walk(self._state, project, request.job):
                    for batch, sandboxes in pieces:
                        tally.add(batch, sandboxes)
                        size += len(sandboxes)
                whole = tally.result()
                whole.samples, whole.nodes = self._history(whole.step), self._nodes()
                self._made[key] = time.monotonic() + (size // SLICE) * REUSE, whole
            return self._made[key][1]

    async def members(self, project: str, data: bytes) -> Members:
        request = wire.decode(AskMembers, data)
        wanted, search, rank = set(request.tags), request.search.strip().casefold(), _RANKS[request.order]
        fits = functools.cache(lambda *kind: wanted.issubset(_tags(*kind)))
        best: list[tuple[overview.Place, Sandbox]] = []
        total = remaining = 0
        async with self._lines.setdefault(project, asyncio.Lock()), self._walking:
            async for pieces in _walk(self._state, project, request.job):
                found = []
                for batch, sandboxes in pieces:
                    grader, named = batch.spec.is_grader, not search or _finds(search, batch.spec)
                    for sandbox in sandboxes:
                        if (named or search in sandbox.id) and fits(
                            grader, sandbox.ending or sandbox.phase, sandbox.violations, sandbox.passed
                        ):
                            total += 1
                            place = overview.place(rank(sandbox, batch.created_at, request.at), sandbox.id)
                            if not request.after or place > request.after:
                                remaining += 1
                                if len(best) < overview.MEMBERS or place < best[-1][0]:
                                    found.append((place, sandbox))
                best = sorted(best + found)[: overview.MEMBERS]
        items = [_member(sandbox, place[0]) for place, sandbox in best]
        return Members(items=items, total=total, remaining=remaining)

    def _nodes(self) -> dict[str, overview.NodeLoad]:
        return {
            node: overview.NodeLoad(
                sandboxes=beat.sandboxes,
                room=beat.room,
                nearest_limit=beat.nearest_limit,
                memory=beat.usage.memory,
                budget=beat.largest.memory,
                cpu_pressure=beat.usage.cpu_pressure,
            )
            for node, beat in itertools.islice(self._beats.items(), overview.MAX_NODES)
        }

    def _sample(self) -> Sample:
        if (number := int(time.time() // SAMPLE_STEP)) not in self._samples:
            self._samples[number] = Sample()
            if len(self._samples) > overview.LONGEST_WINDOW // SAMPLE_STEP:
                del self._samples[next(iter(self._samples))]
        return self._samples[number]

    def _history(self, step: int) -> dict[int, Sample]:
        bins: dict[int, Sample] = {}
        for number, sample in list(self._samples.items())[-overview.BINS * step // SAMPLE_STEP :]:
            whole = bins.setdefault(number * SAMPLE_STEP // step, Sample())
            whole.memory, whole.budget = max(whole.memory, sample.memory), sample.budget
            whole.hits += sample.hits
            whole.misses += sample.misses
            whole.waited += sample.waited
        return bins

    async def hear_reads(self, message: Msg) -> None:
        reads, sample = wire.decode(CacheReads, message.data), self._sample()
        sample.hits += reads.hits
        sample.misses += reads.misses
        sample.waited += reads.waited

    async def run(self) -> None:
        while True:
            await asyncio.sleep(SAMPLE_STEP / 2)
            sample = self._sample()
            sample.memory = max(sample.memory, sum(beat.usage.memory for beat in self._beats.values()))
            sample.budget = sum(beat.largest.memory for beat in self._beats.values())


def _member(sandbox: Sandbox, rank: float) -> Member:
    spec, state = sandbox.batch.spec, sandbox.ending or sandbox.phase
    return Member(
        id=sandbox.id,
        rank=rank,
        tags=list(_tags(spec.is_grader, state, sandbox.violations, sandbox.passed)),
        job=spec.job,
        key=spec.key,
        image=spec.image,
        node=sandbox.placed_on,
        created_at=sandbox.batch.created_at,
        started_at=sandbox.started_at,
        ended_at=sandbox.ended_at,
    )
