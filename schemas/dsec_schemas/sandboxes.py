"""Creating, finding and stopping sandboxes: what clients and lifecycle say to each other."""

import hashlib
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from dsec_schemas.fields import GIB, KIB, MIB, AbsolutePath, Environment, Name, PathText, Size, Text
from dsec_schemas.images import MAX_LAYERS, Reference, Root
from dsec_schemas.network import BACKENDS, Rules, unsupported
from dsec_schemas.subjects import DEFAULT_PROJECT
from dsec_schemas.usage import Usage
from dsec_schemas.wire import Message, Model, Problem

SHARDS = 12
"""One, two, three, four, six or twelve replicas of lifecycle divide them evenly."""
TURN = "its turn"
"""What a queued sandbox waits for if nothing else holds it up."""
MAX_BATCH = 50_000
MAX_SPEC = 256 * KIB
LONGEST = 30 * 86400
"""Seconds, for any timeout."""
PAGE = 1000
LONG_POLL = 5.0
"""The longest that a service holds a request before it answers "not yet"."""

Backend = Literal["container", "microvm", "vm", "fncall", "simulated"]
"""A `fncall` sandbox is a pool of warm interpreters, which the SDK makes by itself. A `simulated` one is only a record,
on the stand-in nodes of `dsec loadgen`."""
Qos = Literal["latency", "normal", "batch"]
OverQuota = Literal["queue", "raise"]
Phase = Literal["queued", "starting", "running", "paused", "stopping", "ended"]
Ending = Literal["stopped", "idle", "failed", "lost"]
"""`failed`: it never started. `lost`: the platform lost it."""

Labels = Annotated[
    dict[Annotated[str, Field(max_length=128)], Annotated[str, Field(max_length=1024)]], Field(max_length=64)
]
User = Annotated[Text, Field(min_length=1, max_length=128, coerce_numbers_to_str=True)]
Seconds = Annotated[float, Field(gt=0, le=LONGEST)]


class Limits(Model):
    cpu: float = Field(1, ge=0.01, le=4096)
    memory: Size = Field(2 * GIB, ge=8 * MIB)
    disk: Size = Field(10 * GIB, ge=8 * MIB, le=1024 * GIB)
    pids: int = Field(1024, ge=1, le=65536)


class Origin(Model):
    """What a fork starts from. Lifecycle copies the rest of its spec from the parent's."""

    sandbox: Name
    checkpoint: Name
    grader: bool = False
    """It has the request's own `layers` and `network`. The parent's secrets are hidden in its log, but not set."""


class Spec(Limits):
    """What a sandbox is to be."""

    image: Reference
    layers: list[Reference] = Field([], max_length=MAX_LAYERS)
    backend: Backend = "container"
    qos: Qos = "normal"
    network: Rules = []
    protect: Annotated[list[AbsolutePath], Field(max_length=256)] = []
    env: Environment = {}
    secrets: Environment = {}
    """Variables whose values are kept out of trajectories."""
    user: User | None = None
    cwd: PathText | None = None
    preload: Annotated[list[Annotated[str, Field(pattern=r"^[\w.]+$", max_length=200)]], Field(max_length=64)] = []
    """Modules that a `fncall` pool has imported."""
    login: bool = False
    entrypoint: bool = False
    labels: Labels = {}
    node_labels: Annotated[dict[Name, Name], Field(max_length=8)] = {}
    avoid_nodes: Annotated[list[Name], Field(max_length=256)] = []
    """It goes to one of these only if no other node has room."""
    idle_timeout: Seconds = 1800
    pause_timeout: Seconds = 86400
    trajectory: bool = True
    origin: Origin | None = None
    job: Name | None = None
    key: Annotated[str, Field(min_length=1, max_length=512)] | None = None

    @property
    def is_grader(self) -> bool:
        return bool(self.origin and self.origin.grader)

    def limits(self) -> Limits:
        return Limits(cpu=self.cpu, memory=self.memory, disk=self.disk, pids=self.pids)


class Create(Message, Spec):
    """On `subjects.create`. Sending the same `id` again creates nothing more."""

    id: Name | None = None
    """By default `s<n>`, where n is the sequence number on its receipt."""
    count: int = Field(1, ge=1, le=MAX_BATCH)
    timeout: Seconds = 600
    """How long it may queue."""
    over_quota: OverQuota = "queue"
    replay: bool = False
    """Answer with the sandbox that has this key, even if it has been used or has ended."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.key is not None and self.count > 1:
            raise ValueError("a key names one sandbox, so count must be 1")
        if self.network and self.backend not in BACKENDS:
            raise ValueError(unsupported(self.backend))
        if self.replay and self.key is None:
            raise ValueError("replay needs the key of the sandbox to go back to")
        if self.key is not None and not self.trajectory:
            raise ValueError("a sandbox with a key needs its trajectory")
        if len(self.model_dump_json().encode()) > MAX_SPEC:
            raise ValueError(f"a create request has at most {MAX_SPEC:,} bytes; put large values in a file")
        return self

    def spec(self) -> Spec:
        return Spec.model_construct(**{name: getattr(self, name) for name in Spec.model_fields})


_SHARD_NAMES = {f"{shard:02x}": shard for shard in range(SHARDS)}


def shard_for(project: str, request: str, key: str | None = None) -> int:
    """Of a create request. A key decides it, so that one lifecycle replica sees every use of the key."""
    name = f"{project}\0{key or request}".encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(name, digest_size=4).digest()) % SHARDS


def batch_id(project: str, request: str, shard: int) -> str:
    """What a request's sandbox ids start with: two digits of shard, then a hash."""
    name = f"{project}\0{request}".encode()
    return f"{shard:02x}{hashlib.blake2b(name, digest_size=7).hexdigest()}"


def shard_of(sandbox_or_batch_id: str) -> int:
    return int(sandbox_or_batch_id[:2], 16)


def shard_named(text: str) -> int | None:
    """Like `shard_of`, for what may be no id at all."""
    return _SHARD_NAMES.get(text[:2])


class Wait(Message):
    """`lifecycle.wait`: the outcomes of a create request, in order, from number `after`."""

    request: Name
    after: int = Field(0, ge=0)


class Outcome(Model):
    id: str
    problem: Problem | None = None
    """None if the sandbox started."""
    joined: bool | None = None
    """True if an earlier request with the same key made it."""


NOT_YET_READ = "lifecycle to read the request"
"""What a request waits for while lifecycle does not know it."""


class Outcomes(Message):
    items: list[Outcome]
    """Empty if the next one is still on its way: ask again."""
    waiting_for: str | None = None


class Cancel(Message):
    """`lifecycle.cancel`: stop what a create request has made or will make, from number `after`."""

    request: Name
    after: int = Field(0, ge=0)


class Get(Message):
    """`lifecycle.get`."""

    id: Name


class Stop(Message):
    """`lifecycle.stop`: works in any state."""

    id: Name


class Info(Message):
    id: str
    scope: str = DEFAULT_PROJECT
    """Its project, with `--run` added if a run token made it."""
    state: Phase
    image: str
    layers: list[str]
    digests: dict[str, str]
    """The image that each reference stood for."""
    root: Root | None = None
    """Left out of listings."""
    usage: Usage | None = None
    """Added by `Sandbox.info`, while it lives."""
    parent: str | None = None
    backend: Backend
    qos: Qos
    limits: Limits
    labels: dict[str, str]
    job: str | None = None
    key: str | None = None
    node: str | None = None
    created_at: float
    started_at: float | None = None
    ended_at: float | None = None
    ending: Ending | None = None
    detail: str | None = None
    """Why it waits, or why it ended."""


class List(Message):
    """`lifecycle.list`: sandboxes that have not ended, oldest first."""

    job: Name | None = None
    labels: Labels = {}
    after: str | None = None
    """The `next` of the page before."""


class Listing(Message):
    items: list[Info]
    next: str | None = None
