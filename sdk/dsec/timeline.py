"""One sandbox's life, told from the event log: why it waited, why that node, why it ended."""

from collections import defaultdict
from collections.abc import AsyncIterable, Iterable

from dsec.history import KINDS, Rebuilt, Record
from dsec_schemas.errors import NotFound
from dsec_schemas.events import concerns
from dsec_schemas.sandboxes import TURN, Phase
from dsec_schemas.state import Sandbox
from dsec_schemas.wire import Message, Model

CAUSES = 4
"""The most that one sentence names."""


class Moment(Model):
    at: float
    sequence: int
    kind: str
    """The event's type."""
    state: Phase
    """After it."""
    text: str


class Timeline(Message):
    """The texts quote users and sandboxes: escape them."""

    sandbox: str
    state: Phase
    waited: str
    waits: dict[str, float]
    """Seconds before its start, by what it waited for."""
    placed: str | None
    ended: str | None
    moments: list[Moment]


def span(seconds: float) -> str:
    for unit, size in (("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= size * (1 if unit == "s" else 2):
            return f"{seconds / size:.1f} {unit}"
    return f"{max(0, seconds) * 1000:.1f} ms"


def _request(record: Record) -> str:
    spec = record["spec"]
    what = " + ".join([spec["image"], *spec["layers"]])
    if origin := spec.get("origin"):
        what = f"{'a grader' if origin['grader'] else 'a fork'} of {origin['sandbox']}"
    others = [f"{name} {spec[name]}" for name in ("backend", "job", "key") if spec.get(name)]
    among = f", one of {record['count']:,}" if record["count"] > 1 else ""
    return f"Queued{among}: {what} ({', '.join(others)})."


def _choice(record: Record) -> str:
    attempt = f", at attempt {record['attempt']}" if record["attempt"] > 1 else ""
    return f"Node {record['node']} was chosen{attempt}{f': {why}' if (why := record.get('why')) else ''}."


def _ending(sandbox: Sandbox, before: Phase) -> str:
    spec, cause = sandbox.batch.spec, sandbox.problem.message.rstrip(".") if sandbox.problem else "no cause is recorded"
    match sandbox.ending:
        case "idle" if sandbox.problem:
            return f"Its time ran out: {cause}."
        case "idle" if before == "paused":
            return f"It stayed paused for its pause_timeout of {span(spec.pause_timeout)}."
        case "idle":
            return f"Nothing used it for its idle_timeout of {span(spec.idle_timeout)}."
        case "failed":
            return f"It never started: {cause}."
        case "lost":
            return f"The platform lost it: {cause}."
    if sandbox.started_at is None:
        return "It was stopped, or its request was cancelled, before it started."
    return f"It was stopped on request, {span((sandbox.ended_at or 0) - sandbox.started_at)} after its start."


def _text(record: Record) -> str:
    node = f"Node {record['node']}"
    match record["type"]:
        case "admitted":
            return _request(record)
        case "joined":
            return "Another request with its key was given this sandbox."
        case "waiting":
            return f"Waiting for {record['reason']}."
        case "assigned":
            return _choice(record)
        case "refused":
            return f"{node} refused it: {record['reason']}."
        case "started":
            return f"{node} started it."
        case "moved":
            return f"It moved from node {record['source']}, which was drained. {_choice(record | {'attempt': 1})}"
        case "used":
            return "Its first operation began."
        case "paused":
            return f"Paused, which freed {record['freed'] / 2**20:,.1f} MiB."
        case "violated":
            return f"A violation ({record['kind']}): {record['detail']}"
        case "stopping":
            return f"{node} was told to stop it."
        case "graded":
            return f"Graded: it {'passed' if record['passed'] else 'did not pass'}."
    return f"{record['type'].capitalize()}."


class Teller:
    """Feed it records in order. Those of other sandboxes do no harm."""

    def __init__(self, sandbox_id: str) -> None:
        self._id, self._rebuilt = sandbox_id, Rebuilt()
        self._moments: list[Moment] = []
        self._waits: defaultdict[str, float] = defaultdict(float)
        self._cause: str | None = None
        self._since = 0.0
        self._trimmed = False
        self._placed: str | None = None
        self._ended: str | None = None

    @property
    def _sandbox(self) -> Sandbox | None:
        return self._rebuilt.state.sandboxes.get(self._id)

    def _wait_for(self, cause: str | None, at: float) -> None:
        if self._cause and at > self._since:
            self._waits[self._cause] += at - self._since
        self._cause, self._since = cause, max(at, self._since)

    def feed(self, record: Record) -> None:
        if record["type"] == "trimmed":
            self._trimmed = True
        if not concerns(record, self._id):
            return
        before = known.phase if (known := self._sandbox) else None
        self._rebuilt.apply(record)
        kind, at = record["type"], record["at"]
        if not (sandbox := self._sandbox) or (kind == "waiting" and before != "queued"):
            return
        if kind == "summary":
            if before is None:
                self._sum_up(record, sandbox)
            return
        if (
            record["sequence"]
            <= self._rebuilt.state.seen.get(sandbox.batch.id, (-1, -1))[KINDS[kind].writer == "lifecycle"]
        ):
            return
        text = _text(record)
        if before is None:
            self._wait_for("lifecycle to read the request", record.get("sent") or at)
            self._wait_for(TURN, at)
        elif kind == "waiting":
            if self._cause == TURN and self._moments[-1].kind != "waiting":  # written once the wait has lasted a while
                self._cause = record["reason"]
            self._wait_for(record["reason"], at)
        elif kind == "moved":
            if text == self._placed:
                return
            self._placed = text
        elif sandbox.phase == before:
            if kind in ("admitted", "assigned", "ended", "closed") or self._moments[-1].text == text:
                return  # written twice, or too late to change anything
        elif sandbox.phase == "ended":
            text = self._ended = _ending(sandbox, before)
        elif kind == "assigned":
            self._placed = text
            self._wait_for(f"node {record['node']} to start it", at)
        elif kind == "refused":
            self._cause = f"node {record['node']}, which refused it ({record['reason']})"
            self._wait_for(TURN, at)
        if sandbox.settled:
            self._wait_for(None, at)
        self._moments.append(Moment(at=at, sequence=record["sequence"], kind=kind, state=sandbox.phase, text=text))

    def _sum_up(self, record: Record, sandbox: Sandbox) -> None:
        at, created = record["at"], sandbox.batch.created_at
        self._wait_for("what its expired events would tell", created)
        self._wait_for(None if sandbox.settled else TURN, sandbox.started_at or sandbox.ended_at or at)
        if node := sandbox.placed_on:
            self._placed = f"Node {node} had it. The event with the reason has expired."
        if sandbox.phase == "ended":
            self._ended = _ending(sandbox, "running")
        text = f"Its events up to here have expired. It was asked for {span(at - created)} earlier."
        self._moments.append(Moment(at=at, sequence=0, kind="summary", state=sandbox.phase, text=text))

    def _waited(self) -> str:
        longest = sorted(self._waits.items(), key=lambda item: -item[1])[:CAUSES]
        parts = ", ".join(f"{span(seconds)} for {cause}" for cause, seconds in longest)
        if self._cause:
            return f"It is waiting for {self._cause}{f'. Before that: {parts}' if parts else ''}."
        return f"It waited {span(sum(self._waits.values()))}: {parts}." if parts else "It did not wait."

    def timeline(self) -> Timeline:
        if not (sandbox := self._sandbox):
            expired = "; its first events have expired, or were filtered out" if self._rebuilt.orphans else ""
            expired = expired or "; its events may have expired" * self._trimmed
            raise NotFound(f"the log has no admission of a sandbox {self._id}{expired}")
        return Timeline(
            sandbox=self._id,
            state=sandbox.phase,
            waited=self._waited(),
            waits=dict(self._waits),
            placed=self._placed,
            ended=self._ended,
            moments=self._moments,
        )


def tell(records: Iterable[Record], sandbox_id: str) -> Timeline:
    """From `Client.events(sandbox=...)` or `history.read_file`."""
    teller = Teller(sandbox_id)
    for record in records:
        teller.feed(record)
    return teller.timeline()


async def explain(records: AsyncIterable[Record], sandbox_id: str) -> Timeline:
    """From `AsyncClient.events(sandbox=...)`."""
    return tell([record async for record in records], sandbox_id)
