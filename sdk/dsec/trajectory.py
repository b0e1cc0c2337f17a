"""Reading a sandbox's trajectory."""

import base64
import itertools
import json
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any

from dsec.connection import Connection
from dsec.result import Result
from dsec_schemas import trajectories, wire
from dsec_schemas.errors import Error
from dsec_schemas.sandboxes import Get, Info
from dsec_schemas.trajectories import ReadSteps, StepPage

Stored = tuple[trajectories.Step, bytes]


@dataclass(frozen=True)
class Step:
    """One operation and its outcome."""

    index: int
    call: str
    """In short, as one line."""
    action: dict[str, Any] = field(repr=False)
    """Its `kind` and arguments."""
    input: bytes = field(repr=False)
    result: Result | None
    error: Error | None
    whole: bool
    """False if its input or its output was too large for the log."""
    started_at: float
    ended_at: float
    output: tuple[bytes, bytes] = field(repr=False)
    """Its stdout and stderr, also if it ended in an error."""

    @property
    def kind(self) -> str:
        return str(self.action["kind"])

    @property
    def value(self) -> Any:
        """What a `record` logged."""
        return json.loads(self.input) if self.kind == "record" else None

    def to_json(self) -> str:
        """One line of JSONL. Bytes that are not UTF-8 are under a name that ends in `_base64`."""
        line = {"v": 1, "index": self.index, "started_at": self.started_at, "ended_at": self.ended_at, **self.action}
        data = {"input": self.input, "stdout": self.output[0], "stderr": self.output[1]}
        if result := self.result:
            line |= {name: getattr(result, name) for name in ("status", "exit_code", "truncated", "duration")}
        if self.error:
            line["error"] = wire.Problem.of(self.error).model_dump()
        for name, value in data.items():
            try:
                line[name] = value.decode()
            except UnicodeDecodeError:
                line[f"{name}_base64"] = base64.b64encode(value).decode()
        return json.dumps(line | {"whole": self.whole})


async def stored_page(connection: Connection, sandbox_id: str, after: int = 0) -> tuple[list[Stored], int | None]:
    """Some steps, in the order in which they ended, and where the next page begins. Long bodies stay on the server."""
    request = wire.build(ReadSteps, sandbox=sandbox_id, sequence=after)
    page, data = await connection.lifecycle_data("trajectory", request, StepPage)
    bounds = itertools.pairwise(itertools.accumulate(page.sizes, initial=0))
    return [wire.decode_reply(trajectories.Step, data[start:end]) for start, end in bounds], page.next


async def stored_steps(connection: Connection, sandbox_id: str) -> dict[int, Stored]:
    """All of them, by index, in order."""
    found: dict[int, Stored] = {}
    after: int | None = 0
    while after is not None:
        page, after = await stored_page(connection, sandbox_id, after)
        found |= {stored[0].index: stored for stored in page}
    return dict(sorted(found.items()))


async def expand(connection: Connection, sandbox_id: str, stored: Stored) -> Step:
    step, body = stored
    requests = [ReadSteps(sandbox=sandbox_id, sequence=number) for number in step.blobs]
    body += b"".join([(await connection.lifecycle_data("blob", request, wire.Empty))[1] for request in requests])
    action, given, stdout, stderr = (
        body[a:b] for a, b in itertools.pairwise(itertools.accumulate(step.sizes, initial=0))
    )
    result = None
    if end := step.exit:
        result = Result(end.status, end.code, stdout, stderr, step.truncated, end.duration, end.queued, end.fresh_shell)
    error = step.problem.exception() if step.problem else None
    try:
        arguments = json.loads(action)
    except ValueError:  # a short secret also matched the JSON around it
        arguments = {"kind": "redacted"}
    return Step(
        step.index,
        step.call,
        arguments,
        given,
        result,
        error,
        step.whole and step.whole_input,
        step.started_at,
        step.ended_at or 0,
        (stdout, stderr),
    )


async def steps(connection: Connection, sandbox_id: str) -> AsyncGenerator[Step, None]:
    stored = await stored_steps(connection, sandbox_id)
    if not stored:  # raises if there never was such a sandbox
        await connection.lifecycle("get", Get(id=sandbox_id), Info)
    for one in stored.values():
        yield await expand(connection, sandbox_id, one)
