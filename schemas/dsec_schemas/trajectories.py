"""The trajectory: a sandbox's operations and their results, in the stream `DSEC_TRAJECTORIES`.

A step is one message. Its *body* is four parts, end to end: the action's JSON, the input, stdout and stderr.
A short body is the message's raw data. A long one is in messages of its own, which the step refers to.
"""

from dsec_schemas.fields import KIB, MIB, Name
from dsec_schemas.operations import Action, Command, Exit, FileCall, Record
from dsec_schemas.wire import Message, Problem

INLINE = 64 * KIB
MAX_DATA = 16 * MIB
"""Of an input, or of a file that was read. Past it the step holds none of that data, and says so."""

MAX_SANDBOX = 1024 * MIB
"""Once one sandbox has logged this much, its steps keep only bodies that are short."""

RETENTION = 7 * 86400


class Step(Message):
    index: int
    """The order in which the sandbox received its operations, from 0. Steps are written as they end."""
    op: str
    call: str
    """The action, in short."""
    fingerprint: str | None = None
    """Present if a replay is to repeat this call."""
    concurrent: bool = True
    """False if its caller did not wait for its end, so that later calls cannot have raced with it."""
    started_at: float
    ended_at: float | None = None
    exit: Exit | None = None
    problem: Problem | None = None
    truncated: bool = False
    whole: bool = True
    """Whether it has what a replay needs."""
    whole_input: bool = True
    sizes: tuple[int, int, int, int] = (0, 0, 0, 0)
    blobs: list[int] = []
    """Sequence numbers in the stream."""


class Claim(Message):
    """The answer to `claim`."""

    claim: int
    steps: int
    """How many the sandbox has begun."""
    running: list[Step]
    broken_off: list[Step]
    """Transfers that the earlier client left half done. They are harmless to do again from the start."""


class ReadSteps(Message):
    """`lifecycle.trajectory`: the steps after a sequence number. `lifecycle.blob`: the blob that has this number."""

    sandbox: Name
    sequence: int = 0


class StepPage(Message):
    """Its raw data is the steps' messages, end to end."""

    sizes: list[int]
    next: int | None = None


def describe(action: Action) -> str:
    match action:
        case Command():
            options = action.model_dump(exclude_defaults=True, exclude={"command", "timeout"})
            return f"run({action.command!r}{''.join(f', {name}={value!r}' for name, value in options.items())})"
        case FileCall():
            return f"files.{action.kind}({action.path!r})"
        case Record():
            return f"record({action.name!r})"
    return f"{action.kind}({action.model_dump(exclude_defaults=True, exclude={'kind'}) or ''})"


def placeholder(secret_name: str) -> bytes:
    """What stands in the log where a secret's value was."""
    return f"[secret {secret_name}]".encode()
