"""Running tests on a sandbox's work, away from the sandbox."""

import asyncio
import base64
import contextlib
import dataclasses
import functools
import json
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, cast

from pydantic import Field

from dsec import junit
from dsec.channel import Channel
from dsec.connection import Connection
from dsec.image_layers import Layers
from dsec.result import Result
from dsec_schemas import wire
from dsec_schemas.errors import InvalidRequest, NotFound, QuotaExceeded, Wrecked
from dsec_schemas.fields import MIB, AbsolutePath, PathText
from dsec_schemas.images import ImageInfo, ImageRequest, Reference
from dsec_schemas.operations import Command, Sieve, Sieved
from dsec_schemas.sandboxes import Origin
from dsec_schemas.trajectories import MAX_DATA

if TYPE_CHECKING:
    from dsec.sandbox import AsyncSandbox
    from dsec_schemas.events import ViolationKind

_STREAMS = ("stdout_bytes", "stderr_bytes")
Mode = Literal["sealed", "live", "in_place"]
MAX_REPORT, MAX_FETCHED, MAX_OUTPUT = 64 * MIB, 4 * MIB, MIB
SMALL_REPORT = 1 << 16
"""A larger one is parsed in a thread, so that the caller's other rollouts go on."""


@dataclass(frozen=True, repr=False)
class Grade(Result):
    passed: bool = False
    """The command exited with 0; and with `junit`, some test passed, none failed, and every required one passed."""
    tests: dict[str, junit.Outcome] = field(default_factory=dict)
    dropped: list[str] = field(default_factory=list)
    """The changed paths that the grader did not get: at most 1,000 flagged ones and 1,000 others."""
    flagged: dict[str, str] = field(default_factory=dict)
    """Those of them that were under `keep` but could steer the test runner, each with the reason."""
    files: dict[str, bytes] = field(default_factory=dict)
    sealed: bool = True

    def __repr__(self) -> str:
        return f"Grade(passed={self.passed}, flagged={self.flagged}, {super().__repr__().removeprefix('Result(')}"

    def to_plain(self) -> dict[str, Any]:
        plain = dataclasses.asdict(self)
        plain["files"] = {path: base64.b64encode(data).decode() for path, data in self.files.items()}
        return _fitted(plain | {name: plain[name].decode("latin-1") for name in _STREAMS})

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Grade":
        plain["files"] = {path: base64.b64decode(data) for path, data in plain["files"].items()}
        return cls(**plain | {name: plain[name].encode("latin-1") for name in _STREAMS})


def _fitted(plain: dict[str, Any]) -> dict[str, Any]:
    """Graded code chooses the size of its output and its report, and must not turn its grade into an error by that."""

    def size(value: object) -> int:
        return len(json.dumps(value, ensure_ascii=False).encode())

    while size(plain) > MAX_DATA:
        name = max(("tests", *_STREAMS), key=lambda name: size(plain[name]))
        half = len(plain[name]) // 2
        plain[name] = dict(list(plain[name].items())[:half]) if name == "tests" else plain[name][:half]
        plain["truncated"] = True
    return plain


class Violation(NamedTuple):
    kind: "ViolationKind"
    detail: str
    at: float


class Task(wire.Model):
    command: Command
    keep: list[AbsolutePath]
    layers: list[Reference]
    junit: PathText | None
    require: list[str]
    allow: list[PathText]
    fetch: list[PathText] = Field(max_length=256)
    network: list[str]
    mode: Mode


async def violations(connection: Connection, sandbox_id: str) -> list[Violation]:
    from dsec.history import Rebuilt  # every `dsec` command loads this module
    from dsec_schemas.events import EventPage, ReadEvents

    request, found = ReadEvents(sandbox=sandbox_id, type="violated"), []
    rebuilt = Rebuilt()
    while True:
        page = await connection.lifecycle("events", request, EventPage)
        for event in page.items:
            if event["type"] == "summary":
                rebuilt.apply(event)
            elif event["type"] == "violated":
                found.append(Violation(event["kind"], event["detail"], event["at"]))
        if not page.more:
            break
        request.after, request.cursor = page.next, page.cursor
    if not (old := rebuilt.state.sandboxes.get(sandbox_id)):
        return found
    expired = cast("tuple[ViolationKind, ...]", old.violations)
    return [Violation(kind, "its details have expired", old.batch.created_at) for kind in expired] + found


async def grade(agent: "AsyncSandbox", task: Task) -> Grade:
    if task.require and not task.junit:
        raise InvalidRequest("require needs junit=, the path of the report that the command writes")
    if task.network and task.mode != "sealed":
        raise InvalidRequest(f"with mode={task.mode!r} the tests have the agent's network; use set_network")
    try:
        return await _grade(agent, task)
    except Wrecked as error:  # were it raised, an agent could get a bad episode masked
        return Grade("crashed", 126, b"", f"dsec: {error}\n".encode(), False, 0, 0, sealed=task.mode != "in_place")


async def _grade(agent: "AsyncSandbox", task: Task) -> Grade:
    if task.mode == "in_place":
        await _unpack(agent, task.layers, task.command.timeout)
        return await _examine(agent, task, Sieved())
    channel: Channel = agent._channel
    live = task.mode == "live"
    action = wire.build(Sieve, keep=task.keep, allow=task.allow, cwd=task.command.cwd, share_network=live)
    if live:
        await agent.resume()
    with await channel.operation(action) as op:
        if not (result := await op.run(memoryview(b""))).ok:
            raise Wrecked(result.stderr.removeprefix("dsec: ").strip())
        sieved = wire.decode(Sieved, result.stdout_bytes)
        origin = Origin(sandbox=agent.id, checkpoint=sieved.checkpoint, grader=True)
        (grader,) = await agent._children(1, {"origin": origin, "layers": task.layers, "network": task.network})
    try:
        return await _examine(grader, task, sieved)
    finally:
        if live:  # its processes may hold ports in the agent's network
            await grader.stop()
        else:
            channel.connection.later(grader.stop())


async def _unpack(sandbox: "AsyncSandbox", references: Sequence[str], timeout: float) -> None:
    layers = Layers(sandbox._channel.connection)
    for reference in references:
        for digest in (await layers.ask("get", ImageRequest(image=reference), ImageInfo)).layers:
            process = await sandbox.spawn(["tar", "-x", "--no-overwrite-dir", "-C", "/"], user="0", timeout=timeout)
            with contextlib.suppress(NotFound):  # it has ended; its result says why
                async for block in layers.download(digest):
                    await process.write(block)
            await process.close_stdin()
            if not (result := await process.wait()).ok:
                raise Wrecked(
                    f"cannot unpack {reference} with the sandbox's own tar: {result.stderr[-300:] or result.status}"
                )


async def _examine(sandbox: "AsyncSandbox", task: Task, sieved: Sieved) -> Grade:
    def located(path: str) -> str:
        return posixpath.join(task.command.cwd or "", path)

    # What the graded code does to these files is its own doing, so it is no error.
    unreadable = contextlib.suppress(FileNotFoundError, InvalidRequest, PermissionError, QuotaExceeded)
    if task.junit:
        with unreadable:  # a report that is already there is the agent's
            await sandbox.files.remove(located(task.junit), recursive=True, user="0")
    result = await sandbox._channel.run(task.command)
    report, files, room = b"", {}, MAX_FETCHED
    if task.junit:
        with unreadable:
            report = await sandbox.files.read(located(task.junit), user="0", max_size=MAX_REPORT)
    for path in task.fetch:
        with unreadable:
            files[path] = await sandbox.files.read(located(path), user="0", max_size=room)
            room -= len(files[path])
    parse = functools.partial(junit.outcomes, report, task.require)
    tests = await asyncio.to_thread(parse) if len(report) > SMALL_REPORT else parse()
    seen = set(tests.values())
    tests_pass = (
        "passed" in seen and seen <= {"passed", "skipped"} and all(tests[name] == "passed" for name in task.require)
    )
    return Grade(
        **dataclasses.asdict(result),
        passed=result.ok and (tests_pass or not task.junit),
        tests=tests,
        dropped=sorted([*sieved.outside, *sieved.steering]),
        flagged=sieved.steering,
        files=files,
        sealed=task.mode != "in_place",
    )
