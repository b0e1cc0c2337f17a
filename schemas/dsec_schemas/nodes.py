"""What nodes say about themselves, and how lifecycle asks placement where sandboxes should go."""

from dsec_schemas.sandboxes import Backend, Limits
from dsec_schemas.usage import Usage
from dsec_schemas.wire import Message, Model

HEARTBEAT_INTERVAL = 1.0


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
    """The only one that will do."""
    grader: bool = False
    avoid: list[str] = []
    """Nodes that have just refused."""
    projects: list[str] = []
    """The asking project and those above it."""


class Place(Message):
    asks: list[Ask]
    reserved: dict[str, str] = {}
    """By node, the project that it is kept for."""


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
