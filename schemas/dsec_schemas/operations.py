"""Operations on a running sandbox: what clients and keepers say to each other.

A command, a file call and a connection to a port are all *operations*: each has an input stream, two
output streams and an `Exit`. An operation is named by its client and that client's sequence number.
Every request here may be sent again at will: a `Start` that is already known joins the first one, and
output is read by offset.
"""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from dsec_schemas.fields import MIB, AbsolutePath, Environment, Name, PathText, Size, Text
from dsec_schemas.network import Rules
from dsec_schemas.preview import Preview
from dsec_schemas.sandboxes import LONGEST, Seconds, User
from dsec_schemas.wire import Message, Model

MAX_OUTPUT = 16 * MIB

Status = Literal["exited", "timeout", "oom", "signaled", "crashed", "compile_error"]
OperationId = Annotated[str, Field(pattern=r"^[A-Za-z0-9]{1,32}-[0-9]{1,18}$")]
"""`<client>-<sequence>`."""

Dimension = Annotated[int, Field(ge=1, le=65535)]


class Command(Model):
    kind: Literal["command"] = "command"
    command: Text | Annotated[list[Text], Field(min_length=1)]
    timeout: Annotated[Seconds, BeforeValidator(lambda given: LONGEST if given is None else given)] = 600
    cwd: PathText | None = None
    env: Environment | None = None
    user: User | None = None
    login: bool | None = None
    max_output: Size = Field(MAX_OUTPUT, ge=0, le=256 * MIB)
    """For each stream. Past it, the first half and the last half are kept."""
    merge_stderr: bool = False
    pty: tuple[Dimension, Dimension] | None = None
    """Rows and columns."""
    shell: Name | None = None
    """Run in this lasting shell. If that has to be started, `cwd`, `env`, `user` and `login` apply to it."""


class FileCall(Model):
    """`upload` takes, and `download`, `list` and `stat` give, the stream of `dsec_schemas.tree`.

    `dsec_schemas.details` has the streams of `describe` and `watch`.
    """

    kind: Literal[
        "read", "write", "list", "stat", "realpath", "remove", "mkdir", "rename", "upload", "download",
        "describe", "set_attributes", "watch",
    ]  # fmt: skip
    path: PathText
    user: User | None = None
    mode: int | None = Field(None, ge=0, le=0o7777)
    recursive: bool = False
    to: PathText | None = None
    depth: int | None = Field(None, ge=0)
    attributes: dict[Text, str | None] | None = None


class Connect(Model):
    """A port on the sandbox's loopback. `dsec_schemas.listening` describes the streams of `listen`."""

    kind: Literal["connect", "listen"] = "connect"
    port: Dimension


class Screen(Model):
    """A full VM's display. A screenshot's output is a PNG."""

    kind: Literal["screenshot", "type", "press", "move", "click", "scroll", "down", "up"]
    text: Annotated[str, Field(max_length=10_000)] | None = None
    """What to type, or the keys to press together."""
    x: int | None = None
    y: int | None = None
    button: Literal["left", "middle", "right"] = "left"
    count: int = Field(1, ge=-1000, le=1000)


class Call(Model):
    """A function call, on a pool. `dsec_schemas.calls` describes its input and output."""

    kind: Literal["call"] = "call"
    size: int = Field(ge=0)
    """Of its whole input."""


class CloseShell(Model):
    kind: Literal["close_shell"] = "close_shell"
    shell: Name


class Changes(Model):
    """`diff` prints what has changed since the baseline, each as a letter (A, M or D), a path and a NUL.

    `pack` prints all that differs from the image, as an OCI layer tar. The sandbox stands still meanwhile.
    `preview` prints the first again, as a `Preview`.
    """

    kind: Literal["diff", "pack", "preview"]
    exclude: Annotated[list[PathText], Field(max_length=256)] = []


class Checkpoint(Model):
    """Keep the sandbox's present state on its node. `fork` prints an id, good until the operation is released."""

    kind: Literal["fork", "baseline"]
    drop_processes: bool = False
    count: int = 0
    """How many children are to come."""


class Sieve(Model):
    """Keep the baseline, with only the changes under `keep`, for a grader to start from. Prints `Sieved`."""

    kind: Literal["sieve"] = "sieve"
    keep: Annotated[list[AbsolutePath], Field(max_length=256)]
    allow: Annotated[list[PathText], Field(max_length=256)] = []
    cwd: PathText | None = None
    share_network: bool = False


class Sieved(Model):
    checkpoint: str = ""
    outside: list[str] = []
    """Changes that are not under `keep`. Of a directory that is new, only itself."""
    steering: dict[str, str] = {}
    """Changes under `keep` that could steer the test runner, each with the reason."""
    more: int = 0
    """How many were left out beyond these."""
    preview: Preview = Field(default_factory=Preview)
    """Of all the changes, so that the trajectory shows what was graded."""


class SetNetwork(Model):
    """Replace the sandbox's rules. It resumes no paused sandbox."""

    kind: Literal["set_network"] = "set_network"
    network: Rules


class Record(Model):
    """Does nothing but go in the trajectory, with its input."""

    kind: Literal["record"] = "record"
    name: Annotated[str, Field(max_length=512)]


Action = Call | Command | FileCall | Connect | Screen | CloseShell | Changes | Checkpoint | SetNetwork | Sieve | Record
AnyAction = Annotated[Action, Field(discriminator="kind")]


class Request(Message):
    """A request to a sandbox. Alone, it is `pause`, `resume` or `stop`."""

    claim: int | None = None
    """From a handle that was made with the sandbox's key: 0, or the number that `claim` gave it.

    A newer claim shuts the older handles out, and their operations are the steps that it replays.
    """


class Takeover(Message):
    """`claim`. Answered by `trajectories.Claim`."""

    id: Name


class Pause(Message):
    """The answer to `pause`."""

    freed: int
    """Bytes of memory."""


class Start(Request):
    """`start`. Its raw data begins the input. It is answered like a `Read` from offset 0."""

    op: OperationId
    action: AnyAction
    more_input: bool = False
    detach: bool = False
    """Answer as soon as it has started, and hold its output back for a reader."""
    settled: list[OperationId] = []
    """Earlier operations whose results the client has, and which the keeper may now drop."""
    fingerprint: Annotated[str, Field(max_length=64)] | None = None
    """Of the action and its input, for a later replay to compare."""
    repeats: int | None = None
    """The step that a claim broke off, and whose place in the trajectory this takes."""


class Read(Request):
    """`read`."""

    op: OperationId
    offsets: tuple[int, int] = (0, 0)
    follow: bool = False
    """Answer as soon as there is output, and slow the writer to this reader's pace. Otherwise answer at the end."""
    still_waiting: bool = False
    """This only goes on with an earlier request, so it resumes no paused sandbox."""


class Exit(Model):
    status: Status
    code: int
    duration: float
    queued: float = 0
    fresh_shell: bool = False


class Progress(Message):
    """Its raw data is the new stdout, then the new stderr."""

    starts: tuple[int, int] = (0, 0)
    """Where each begins. If that is past the offset asked for, the bytes between were dropped."""
    stdout_size: int = 0
    exit: Exit | None = None
    """Present once the operation has ended and this reply holds the last of its output."""
    pid: int | None = None
    """Inside the sandbox. In the answer to a command's `Start` with `detach`."""


class Running(Model):
    """A spawned command, or a watch."""

    op: OperationId
    action: AnyAction
    pid: int | None = None
    printed: tuple[int, int]
    read: tuple[int, int]
    """The offsets that its last reader had reached."""


class Processes(Message):
    """The answer to `processes`, which resumes no paused sandbox."""

    items: list[Running]


class SetLifetime(Request):
    """`lifetime`. With `seconds`, the sandbox runs for that long from now, and idling no longer ends it."""

    seconds: float | None = Field(None, ge=0, le=LONGEST)
    then: Literal["stop", "pause"] | None = None
    """By default as it was, and at first `stop`."""


class Life(Message):
    """The answer to `lifetime`, which resumes no paused sandbox."""

    left: float | None = None
    until: float | None = None
    """The same, as a time by the node's clock."""
    then: Literal["stop", "pause"] = "stop"
    paused: bool


class Write(Request):
    """`write`. Its raw data is more input."""

    op: OperationId
    id: OperationId
    """Of this write. One whose sequence number is not past its writer's last is a repeat."""
    close: bool = False


class Written(Message):
    state: Literal["taken", "full", "closed"]
    """`full`: send it again. `closed`: nothing reads the input any more."""


class Control(Request):
    """`control`: signal an operation, or resize its terminal."""

    op: OperationId
    id: OperationId
    signal: int | None = Field(None, ge=1, le=64)
    size: tuple[Dimension, Dimension] | None = None


class Release(Request):
    """`release`: end operations, and drop what the keeper holds of them."""

    ops: list[OperationId] = []
