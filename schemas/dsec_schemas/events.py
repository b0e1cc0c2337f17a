"""The event log. Every change to a sandbox is one of these, and `state.fold` gives their meaning."""

import time
from collections.abc import Callable
from typing import Any, ClassVar, Literal, TypeVar

from pydantic import Field
from typing_extensions import TypedDict

from dsec_schemas import stored, subjects
from dsec_schemas.fields import Name
from dsec_schemas.images import Root
from dsec_schemas.nodes import Ticket
from dsec_schemas.sandboxes import Ending, OverQuota, Phase, Spec, shard_of
from dsec_schemas.wire import Message, Model, Problem

MOST_IDS = 2000
"""In one event."""


class Event(Message):
    writer: ClassVar[str] = "lifecycle"

    type: str
    at: float = Field(default_factory=time.time)
    project: str
    batch: str
    """What the ids of the create request's sandboxes start with."""
    node: str = subjects.NO_NODE
    epoch: int | None = None
    """Of the lifecycle process that wrote it."""
    rivals: bool | None = None
    """On an order: its writer is one of several replicas, and may have been replaced without knowing."""

    @property
    def subject(self) -> str:
        return subjects.event(self.project, shard_of(self.batch), self.writer, self.node, self.type)


class Claimed(Event):
    """A lifecycle process owns the shard of `batch` now. Its epoch is this event's sequence number."""

    type: Literal["claimed"] = "claimed"
    project: str = subjects.SYSTEM

    @classmethod
    def of(cls, shard: int) -> "Claimed":
        return cls(batch=f"{shard:02x}")


class Admitted(Event):
    """Sandboxes `<batch>-0` to `<batch>-<count - 1>` are queued."""

    type: Literal["admitted"] = "admitted"
    request: str
    count: int
    spec: Spec
    deadline: float
    over_quota: OverQuota = "queue"
    sent: float | None = None
    """When the bus stored the request."""


class Waiting(Event):
    """What the batch's queued sandboxes wait for now. It changes no state, and a short wait has none."""

    type: Literal["waiting"] = "waiting"
    reason: str


class Joined(Event):
    """The request's key names an unused sandbox, which answers this request too."""

    type: Literal["joined"] = "joined"
    request: str


class Rejected(Event):
    type: Literal["rejected"] = "rejected"
    request: str
    problem: Problem


class About(Event):
    ids: list[str]

    def answer(self, kind: Callable[..., "R"], ids: list[str], /, **fields: Any) -> "R":
        """The node's report on this order."""
        return kind(project=self.project, batch=self.batch, node=self.node, ids=ids, **fields)


class Assigned(About):
    """Orders `node` to start them."""

    type: Literal["assigned"] = "assigned"
    spec: Spec
    root: Root
    attempt: int
    ticket: Ticket
    why: str | None = None
    """Placement's reason for this node."""


class Stopping(About):
    """Orders `node` to stop them."""

    type: Literal["stopping"] = "stopping"


class Closed(About):
    """Lifecycle has ended them: they never reached a node, or it is gone. If it returns, it must stop them."""

    type: Literal["closed"] = "closed"
    ending: Ending
    problem: Problem | None = None


class Report(About):
    writer: ClassVar[str] = "node"


R = TypeVar("R", bound=Report)


class Refused(Report):
    """The node will not start them; they queue again."""

    type: Literal["refused"] = "refused"
    attempt: int
    reason: str


class Started(Report):
    type: Literal["started"] = "started"
    keeper: int


class Moved(Report):
    """It is on `node` now. The keeper that held it on `source` writes this, once its own copy is gone."""

    type: Literal["moved"] = "moved"
    source: str
    keeper: int
    attempt: int
    why: str | None = None
    """Placement's reason for this node."""


class Used(Report):
    """A keyed sandbox is about to run its first operation."""

    type: Literal["used"] = "used"


class Paused(Report):
    type: Literal["paused"] = "paused"
    freed: int


class Resumed(Report):
    type: Literal["resumed"] = "resumed"


ViolationKind = Literal["network", "dropped", "limit", "crash", "more"]


class Violated(Report):
    """The sandbox did something that its trainer may want to know of. `more`: further ones are not recorded."""

    type: Literal["violated"] = "violated"
    kind: ViolationKind
    detail: str


class Graded(Report):
    """A `grade` of it has ended."""

    type: Literal["graded"] = "graded"
    passed: bool


class Ended(Report):
    type: Literal["ended"] = "ended"
    ending: Ending
    problem: Problem | None = None


class Alike(TypedDict, total=False):
    """The fields of a `state.Sandbox` that differ from a new one's."""

    phase: Phase
    node: str
    keeper: int
    attempt: int
    refusal: str
    used: bool
    violations: tuple[str, ...]
    passed: bool
    started_at: float
    ended_at: float
    ending: Ending
    problem: Problem


class Record(TypedDict):
    """A batch in a checkpoint. A large one has several of these, each with its next sandboxes."""

    id: str
    created_at: float
    deadline: float
    over_quota: OverQuota
    requests: list[str]
    groups: list[tuple[list[int], Alike]]
    """Sandboxes that are alike, by their numbers."""


Seen = tuple[int, int]
"""The sequence numbers up to which a record shows the nodes' events, and lifecycle's."""


class Trimmed(Event):
    """Not in the log, but first for whoever reads a trimmed one. The state is known from `at` and `through` on."""

    type: Literal["trimmed"] = "trimmed"
    batch: str = "00"
    through: int


class Summary(Event):
    """Not in the log: for its readers, this stands for a batch's events that have been trimmed."""

    type: Literal["summary"] = "summary"
    spec: Spec
    root: Root | None = None
    record: Record
    seen: Seen


AnyEvent = (
    Claimed
    | Admitted
    | Waiting
    | Joined
    | Rejected
    | Assigned
    | Stopping
    | Closed
    | Refused
    | Started
    | Moved
    | Used
    | Paused
    | Resumed
    | Violated
    | Graded
    | Ended
)


Readable = AnyEvent | Trimmed | Summary


parse = stored.Reader[AnyEvent]("a sandbox's event", AnyEvent, "type")


def concerns(event: dict[str, Any], sandbox_id: str) -> bool:
    """Of an event as JSON."""
    return sandbox_id in event["ids"] if "ids" in event else sandbox_id.startswith(f"{event['batch']}-")


class Cursor(Model):
    """A reader's place in the start of a trimmed log."""

    through: int
    """The `through` of the `Trimmed` that it began with."""
    shard: int = Field(0, ge=0)
    """`SHARDS` once it has had all summaries."""
    part: int = Field(1, ge=1, lt=2**63)
    record: int = Field(0, ge=0, lt=2**31)


class ReadEvents(Message):
    """`lifecycle.events`: the project's events after a sequence number, or from now if that is -1."""

    after: int = Field(0, ge=-1)
    sandbox: Name | None = None
    type: Name | None = None
    node: Name | None = None
    since: float | None = Field(None, ge=0, le=1e11)
    """Where to begin if `after` is 0: Unix time, by the bus's clock."""
    follow: bool = False
    """Wait a while if there is nothing new."""
    cursor: Cursor | None = None
    """That of the page before."""


class EventPage(Message):
    items: list[dict[str, Any]]
    """Each has its `sequence` added."""
    next: int
    more: bool
    cursor: Cursor | None = None
