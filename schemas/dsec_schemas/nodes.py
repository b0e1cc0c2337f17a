"""What nodes say about themselves, and how lifecycle asks placement where sandboxes should go."""

import zlib
from typing import Literal

from dsec_schemas.sandboxes import Backend, Limits
from dsec_schemas.usage import Usage
from dsec_schemas.wire import Message, Model

HEARTBEAT_INTERVAL = 1.0

OVERFLOW = "overflow"
"""A node with this label gets work only while the others are nearly full."""


def brief(layers: list[str]) -> list[str]:
    """What placement is told of a sandbox's layers."""
    return [digest[:16] for digest in layers[-8:]]


def stack_of(layers: list[str]) -> int:
    """A short name for them, whole or brief."""
    return zlib.crc32("".join(brief(layers)).encode())


class Drain(Message):
    """`subjects.nodes(node, "drain")`: take no new work, and move what can move. Answered by `Draining`."""

    drop_processes: bool = False
    """Move containers too, with their files alone."""


class Holdup(Model):
    reason: str
    count: int
    sandboxes: list[str]
    """The first few."""


class Draining(Message):
    """Also the answer to `subjects.nodes(node, "progress")`."""

    drained: bool
    """False if the node takes new work."""
    sandboxes: int
    """How many it still holds."""
    waiting_for: list[Holdup] = []


class Ticket(Model):
    """Numbers one placement, so that its placer can tell when a heartbeat counts it."""

    placer: str
    serial: int


class Heartbeat(Message):
    node: str
    at: int
    """Nanoseconds on the node's clock. A keeper's id is the time of its start on the same clock."""
    keepers: list[int]
    backends: list[Backend]
    labels: dict[str, str] = {}
    largest: Limits
    """The most that one sandbox may ask for."""
    capacity: int
    sandboxes: int
    room: int
    """How many more it would take now."""
    nearest_limit: str
    """What sets `room`."""
    most: int | None = None
    """How many it could hold as things are, with those that it has. By default `capacity`."""
    drained: bool = False
    out_of_reach: list[int] = []
    """The `stack_of` layers that its store has lately been found to lack."""
    grader_room: int = 0
    """How many graders it would take even with no `room`. Else agents that fill it would wait for each other to end."""
    usage: Usage = Usage()
    seen: dict[str, int] = {}
    """For each placer, the last ticket that these counts include."""


class Ask(Model):
    count: int
    backend: Backend
    limits: Limits
    node_labels: dict[str, str] = {}
    layers: list[str] = []
    node: str | None = None
    """The parent's. A fork prefers it, and a grader takes no other."""
    grader: bool = False
    avoid: list[str] = []
    """Nodes that have just refused."""
    projects: list[str] = []
    """The asking project and those above it."""


class Place(Message):
    asks: list[Ask]
    reserved: dict[str, str] = {}
    """By node, the project that it is kept for."""


class Relocate(Message):
    """On `subjects.RELOCATE`."""

    project: str
    ask: Ask


class Share(Model):
    node: str
    count: int
    ticket: Ticket
    why: str | None = None


class Placed(Model):
    shares: list[Share] = []
    waiting_for: str | None = None
    """Why the shares fall short of the count."""
    never: str | None = None
    """Why no node could ever serve this."""


class Placements(Message):
    answers: list[Placed]


class NodeInfo(Model):
    name: str
    state: Literal["ready", "draining", "drained", "silent"]
    """A node that takes no new work is `draining` while it holds any sandbox."""
    sandboxes: int
    room: int
    nearest_limit: str
    backends: list[Backend]
    labels: dict[str, str]


class Nodes(Message):
    """The answer to `subjects.nodes(NO_NODE, "list")`."""

    items: list[NodeInfo]
