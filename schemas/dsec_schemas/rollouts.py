"""Hosted agent loops: what trainers and the `rollouts` service say to each other, and what it stores.

A *rollout* is a program in a *worker* sandbox that drives one *agent* sandbox, whose id is also the rollout's.
It is running, then finished, then acknowledged. Its *turns* (a request to the model and the reply), its reward
and the program's output are steps in the worker's trajectory. A job has one *trainer*, the latest to attach.
"""

from typing import Annotated, Any, Literal

from pydantic import Field

from dsec_schemas.fields import MIB, Name
from dsec_schemas.operations import Command
from dsec_schemas.wire import Message, Model

PORT = 9797
"""On the worker's loopback."""
LEASE = 5.0
"""A trainer that has been silent for this many seconds is no longer attached."""
MAX_REQUEST, MAX_REPLY = 10 * MIB, 5 * MIB
"""Together they fit in one step of a trajectory."""
PAGE = 128
"""The most items that one poll gives. With the longest keys they still fit in a message."""

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"

PROGRAM = "program-0"
"""The operation that runs the agent program."""
TURN, REWARD = "turn", "reward"
"""The names of the records in the worker's trajectory."""

Ending = Literal["finished", "timeout", "oom", "crashed", "infrastructure_error"]


class Outcome(Model):
    ending: Ending
    detail: str | None = None


class Rollout(Message):
    """`rollouts.start`, and the stored record. Starting one again changes nothing."""

    id: Name
    worker: Name
    job: Name
    key: Annotated[str, Field(max_length=512)]
    program: Command | None = None
    """Dropped once it has finished."""
    outcome: Outcome | None = None


class Find(Message):
    """`rollouts.find`."""

    id: Name


class Found(Message):
    found: bool


class Trainer(Message):
    """`rollouts.attach`, `beat` and `detach`."""

    job: Name
    trainer: Name


class Poll(Trainer):
    """`rollouts.requests` and `rollouts.finished`: what is still open, and came after the cursor."""

    cursor: Annotated[str, Field(max_length=64)] = ""
    limit: int = Field(PAGE, ge=1)
    wait: float = Field(0, ge=0)


class Page(Message):
    cursor: str
    """After a restart the service no longer knows it, and gives what is open again from the start."""
    running: int
    """How many of the job's rollouts have not finished."""


class Pending(Model):
    rollout: str
    key: str
    number: int
    path: str
    size: int


class Requests(Page):
    """Its raw data is the bodies, end to end. Only the last can be cut short; `rollouts.body` has the rest."""

    items: list[Pending]


class Finished(Page):
    items: list[Rollout]


class Body(Trainer):
    """`rollouts.body`: a part of a pending request."""

    rollout: Name
    number: int
    offset: int = Field(ge=0)


class Answer(Body):
    """`rollouts.answer`. Its raw data is a part of the reply, a JSON object. The first whole answer counts."""

    size: int = Field(ge=0, le=MAX_REPLY)
    status: int = Field(200, ge=200, le=599)


class Held(Message):
    """The answer to `answer`."""

    size: int
    """How much of the reply the service has, and so where the next part begins."""


class Acknowledge(Trainer):
    """`rollouts.acknowledge`."""

    rollout: Name


class Turn(Message):
    """The value of a `TURN` record. The first `shared` messages of the request are those of the turn `base`."""

    number: int
    path: str
    digest: str
    request: dict[str, Any]
    base: int = 0
    shared: int = 0
    status: int
    reply: dict[str, Any]


class Reward(Message):
    """The value of a `REWARD` record. The last one counts."""

    reward: float
    info: Any = None
