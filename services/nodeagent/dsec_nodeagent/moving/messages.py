"""What the agents and keepers of two nodes say to each other. Every request may be repeated."""

from dsec_schemas.events import Assigned
from dsec_schemas.wire import Message, Model

POLL = 2.0
"""The longest that a request is held before the answer "not yet"."""
SILENCE = 8.0
"""After this long without an answer from the other node, the attempt is over."""


class Part(Model):
    size: int
    identity: str | None = None
    """Of a file that never changes, and that other parcels may have too."""


class Parcel(Message):
    """The first part is its `Contents`."""

    node: str
    keeper: int
    name: str
    parts: list[Part]


class Pull(Message):
    """`pull`, to the parcel's keeper. Answered by `Piece`."""

    parcel: str
    part: int
    offset: int


class Piece(Message):
    """With the next data at or after the offset asked for, compressed. It has none if the rest is a hole."""

    offset: int


class Export(Message):
    """`export`, to the agent of a fork's parent. Answered by `Exported`."""

    sandbox: str
    checkpoint: str


class Exported(Message):
    parcel: Parcel | None = None


class Receive(Message):
    """`receive`, to the agent of a sandbox's next node. Answered by `Received`."""

    order: Assigned
    parcel: Parcel


class Received(Message):
    keeper: int
    ready: bool


class Settle(Message):
    """`settle`, to the parcel's keeper. Answered by `Settled`."""

    parcel: str


class Settled(Message):
    over: bool
    """The move has been given up, or else is in the log."""


class Gone(Message):
    """`gone`, from a keeper to its agent: it no longer holds a sandbox that has not ended. There is no answer."""

    keeper: int
    sandbox: str


class Staying(Message):
    """The answer to `drain`."""

    reasons: dict[str, list[str]]
    """The keeper's sandboxes, by why they are still there."""
