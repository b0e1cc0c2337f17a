"""The sandbox state machine: a fold over events, with no clock and no I/O.

    queued -> starting -> running -> stopping -> ended
       ^---------'          ^--> paused
        (refused)

Any state may go straight to `ended`, which is final. An event that does not fit the state changes
nothing, so applying one twice is harmless. Lifecycle applies its own events as it writes them and a
node's as they arrive, so the rules give one result whichever of those two the log has first.

A move changes a sandbox's node and not its state. An order to stop may cross it and so miss the
sandbox: lifecycle then gives the order again, to the new node.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from dsec_schemas import events
from dsec_schemas.images import Root
from dsec_schemas.quotas import Tally
from dsec_schemas.sandboxes import Ending, OverQuota, Phase, Spec, shard_of
from dsec_schemas.wire import Problem

_FREE = ("queued", "ended")
MOST_JOINED = 4096
"""A batch remembers its first request, and so many of the latest that joined it. Its record must fit a message."""


@dataclass(slots=True, eq=False)
class Batch:
    """The sandboxes of one create request."""

    id: str
    project: str
    spec: Spec
    created_at: float
    deadline: float
    over_quota: OverQuota = "queue"
    root: Root | None = None
    sandboxes: list["Sandbox"] = field(default_factory=list)
    requests: list[str] = field(default_factory=list)
    live: int = 0


@dataclass(slots=True)
class Sandbox:
    id: str
    batch: Batch = field(compare=False, repr=False)
    phase: Phase = "queued"
    node: str | None = None
    keeper: int | None = None
    attempt: int = 0
    refusal: str | None = None
    used: bool = False
    violations: tuple[str, ...] = ()
    """Each kind, once."""
    passed: bool | None = None
    """Its last grade."""
    started_at: float | None = None
    ended_at: float | None = None
    ending: Ending | None = None
    problem: Problem | None = None

    @property
    def placed_on(self) -> str | None:
        """`node`, unless that is only the last one to refuse it and it waits for another."""
        return None if self.phase == "queued" else self.node

    @property
    def settled(self) -> bool:
        """Whether its create request has an outcome."""
        return self.started_at is not None or self.phase == "ended"


@dataclass
class State:
    sandboxes: dict[str, Sandbox] = field(default_factory=dict)
    live: dict[str, Sandbox] = field(default_factory=dict)
    batches: dict[str, Batch] = field(default_factory=dict)
    requests: dict[tuple[str, str], Batch | events.Rejected] = field(default_factory=dict)
    """By project and request id."""
    keys: dict[tuple[str, str | None, str], Batch] = field(default_factory=dict)
    """By project, job and key."""
    epochs: dict[int, int] = field(default_factory=dict)
    held: defaultdict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))
    """By project, the sandboxes that have a node: neither queued nor ended."""
    seen: dict[str, events.Seen] = field(default_factory=dict)
    """By batch, how much of the log it already showed when it was restored."""

    def apply(self, event: events.Readable, sequence: int = 0) -> None:
        if event.epoch is not None and event.epoch < self.epochs.get(shard_of(event.batch), 0):
            return
        if event.type == "claimed":
            self.epochs[shard_of(event.batch)] = sequence
        elif event.type == "summary":
            self.restore(event.project, event.spec, event.root, event.record, event.seen)
        elif (seen := self.seen.get(event.batch)) and 0 < sequence <= seen[event.writer == "lifecycle"]:
            return
        elif isinstance(event, events.About):
            for sandbox_id in event.ids:
                sandbox = self.sandboxes.get(sandbox_id)
                if sandbox and sandbox.batch.project == event.project:
                    before = sandbox.phase in _FREE
                    self._step(sandbox, event)
                    if change := before - (sandbox.phase in _FREE):
                        self.held[event.project].add(sandbox.batch.spec, change)
        elif event.type != "waiting" and event.type != "trimmed" and self._is_new(event):
            self._answer(event)

    def _is_new(self, event: events.Admitted | events.Joined | events.Rejected) -> bool:
        """An id is admitted again only if its writer had forgotten it, or did not own the shard that had it."""
        if not (known := self.requests.get((event.project, event.request))):
            return True
        name, at, live = (
            (known.id, known.created_at, known.live) if isinstance(known, Batch) else (known.batch, known.at, 0)
        )
        if event.type != "admitted" or shard_of(name) != shard_of(event.batch):
            return event.type == "admitted" and event.batch not in self.batches
        if not live and event.at > at:
            self.forget(known)
            return True
        return False

    def _answer(self, event: events.Admitted | events.Joined | events.Rejected) -> None:
        if isinstance(event, events.Rejected):
            self.requests[event.project, event.request] = event
            return
        if isinstance(event, events.Admitted):
            new = Batch(event.batch, event.project, event.spec, event.at, event.deadline, event.over_quota)
            new.live = event.count
            self._add(new)
            for index in range(event.count):
                sandbox = Sandbox(f"{new.id}-{index}", new)
                new.sandboxes.append(sandbox)
                self.sandboxes[sandbox.id] = self.live[sandbox.id] = sandbox
        if batch := self.batches.get(event.batch):
            batch.requests.append(event.request)
            self.requests[event.project, event.request] = batch
            if len(batch.requests) > 1 + MOST_JOINED:
                self._forget_request(batch, batch.requests.pop(1))

    def _forget_request(self, batch: Batch, request: str) -> None:
        if self.requests.get((batch.project, request)) is batch:
            del self.requests[batch.project, request]

    def _add(self, batch: Batch) -> None:
        self.batches[batch.id] = batch
        if batch.spec.key:
            self.keys[batch.project, batch.spec.job, batch.spec.key] = batch

    def restore(self, project: str, spec: Spec, root: Root | None, record: events.Record, seen: events.Seen) -> None:
        if not (batch := self.batches.get(record["id"])):
            batch = Batch(record["id"], project, spec, record["created_at"], record["deadline"], record["over_quota"])
            batch.root, self.seen[batch.id] = root, seen
            self._add(batch)
            for request in record["requests"]:
                batch.requests.append(request)
                self.requests[project, request] = batch
        fields = {number: alike for numbers, alike in record["groups"] for number in numbers}
        held = 0
        while (alike := fields.get(number := len(batch.sandboxes))) is not None:
            batch.sandboxes.append(sandbox := Sandbox(f"{batch.id}-{number}", batch, **alike))
            self.sandboxes[sandbox.id] = sandbox
            if sandbox.phase != "ended":
                self.live[sandbox.id] = sandbox
                batch.live += 1
                held += sandbox.phase != "queued"
        if held:
            self.held[project].add(spec, held)

    def merge(self, other: "State") -> None:
        """Take in the state of other shards."""
        for name in ("sandboxes", "live", "batches", "requests", "keys", "epochs"):
            getattr(self, name).update(getattr(other, name))
        for project, tally in other.held.items():
            self.held[project].merge(tally)

    def drop(self, shards: Collection[int]) -> None:
        """Forget these shards. To whoever still holds one of their sandboxes, it looks ended."""
        for batch in [batch for batch in self.batches.values() if shard_of(batch.id) in shards]:
            if held := sum(sandbox.phase not in _FREE for sandbox in batch.sandboxes):
                self.held[batch.project].add(batch.spec, -held)
            for sandbox in batch.sandboxes:
                self._end(sandbox, 0, "lost")
            self.forget(batch)
        for rejected in self.rejected(shards):
            self.forget(rejected)

    def rejected(self, shards: Collection[int]) -> list[events.Rejected]:
        return [one for one in self.requests.values() if type(one) is events.Rejected and shard_of(one.batch) in shards]

    def _step(self, sandbox: Sandbox, event: events.About) -> None:
        match event:
            case events.Used():
                sandbox.used = True
            case events.Assigned() if sandbox.phase == "queued" and event.attempt > sandbox.attempt:
                sandbox.phase, sandbox.node, sandbox.attempt = "starting", event.node, event.attempt
                sandbox.batch.root = event.root
            case events.Closed():
                self._end(sandbox, event.at, event.ending, event.problem)
            case events.Violated() if event.kind not in sandbox.violations:
                sandbox.violations += (event.kind,)
            case events.Graded():
                sandbox.passed = event.passed
            case events.Moved():
                if sandbox.node == event.source and event.attempt > sandbox.attempt and sandbox.started_at is not None:
                    sandbox.node, sandbox.keeper, sandbox.attempt = event.node, event.keeper, event.attempt
            case _ if sandbox.node != event.node or sandbox.phase == "ended":
                pass
            case events.Stopping() if sandbox.phase == "queued":
                self._end(sandbox, event.at, "stopped")
            case events.Stopping():
                sandbox.phase = "stopping"
            case events.Refused() if event.attempt == sandbox.attempt and sandbox.started_at is None:
                sandbox.refusal = event.reason
                if sandbox.phase == "stopping":
                    self._end(sandbox, event.at, "stopped")
                else:
                    sandbox.phase = "queued"
            case events.Started() if sandbox.phase != "queued" and sandbox.started_at is None:
                sandbox.started_at, sandbox.keeper = event.at, event.keeper
                if sandbox.phase == "starting":
                    sandbox.phase = "running"
            case events.Paused() if sandbox.phase == "running":
                sandbox.phase = "paused"
            case events.Resumed() if sandbox.phase == "paused":
                sandbox.phase = "running"
            case events.Ended() if sandbox.phase != "queued":
                self._end(sandbox, event.at, event.ending, event.problem)

    def _end(self, sandbox: Sandbox, at: float, ending: Ending, problem: Problem | None = None) -> None:
        if self.live.pop(sandbox.id, None):
            sandbox.phase, sandbox.ended_at, sandbox.ending, sandbox.problem = "ended", at, ending, problem
            sandbox.batch.live -= 1

    def forget(self, batch: Batch | events.Rejected) -> None:
        """Drop the record of a rejected request, or of a batch whose sandboxes have all ended."""
        if isinstance(batch, events.Rejected):
            if self.requests.get((batch.project, batch.request)) is batch:
                del self.requests[batch.project, batch.request]
            return
        if self.batches.get(batch.id) is not batch:
            return
        del self.batches[batch.id]
        for sandbox in batch.sandboxes:
            del self.sandboxes[sandbox.id]
        for request in batch.requests:
            self._forget_request(batch, request)
        if batch.spec.key and self.keys.get(key := (batch.project, batch.spec.job, batch.spec.key)) is batch:
            del self.keys[key]


def fold(log: Iterable[events.AnyEvent]) -> State:
    """The state after a whole log, whose first event has sequence number 1."""
    state = State()
    for sequence, event in enumerate(log, 1):
        state.apply(event, sequence)
    return state
