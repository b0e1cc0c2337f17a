"""A parcel's first part: all of a sandbox that is not in its files."""

from pydantic import ConfigDict

from dsec_schemas.disks import Format
from dsec_schemas.operations import AnyAction, Exit, OperationId
from dsec_schemas.trajectories import Claim
from dsec_schemas.wire import Message, Model, Problem


class _Binary(Model):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")


class Layers(Model):
    """A container's. Each further part is one."""

    above: list[int]
    """For each, how many of the image's layers lie below it."""
    frozen: list[int]
    baseline: list[int] | None = None


class Guest(_Binary):
    """A VM. The further parts are its payload, its `memory`, its stream, and the files of its `disks`."""

    processor: list[str]
    """What the next host's must match, if it runs under KVM."""
    shape: tuple[bool, int, int, int, bool]
    dax: bool
    image_depth: int
    memory: list[str]
    disks: list[list[tuple[Format, int]]]
    """Without the files that the image has."""
    number: int
    unread: bytes
    unsent: bytes
    underway: dict[str, tuple[int, int, int | None]]
    has_agent: bool
    has_baseline: bool
    has_console: bool


class Stream(_Binary):
    head: bytes
    tail: bytes
    total: int
    unread: int | None


class Held(_Binary):
    """An operation that the keeper holds. It has ended if it has an `exit` or a `problem`."""

    id: OperationId
    action: AnyAction
    age: float
    spawned: bool
    pid: int | None
    outputs: list[Stream]
    given: bytes | None
    """Its input so far, unless that is too long for the trajectory."""
    input_ended: bool
    last: dict[str, int]
    exit: Exit | None
    problem: Problem | None


class Memory(Model):
    """What a keeper knows of a sandbox."""

    claim: int
    claimant: str
    used: bool
    idle_for: float
    paused_for: float | None
    lifetime: tuple[float, bool, float] | None
    """Its length, whether it ends in a pause, and what is left of it."""
    operations: list[Held]
    forgotten: list[str]
    floors: dict[str, int]
    steps: Claim | None
    logged: int
    violations: dict[str, set[str]]
    lost_shells: frozenset[str]


class Contents(Message):
    rules: list[str]
    layers: Layers | None = None
    guest: Guest | None = None
    memory: Memory | None = None
    """A fork's parcel has none."""
