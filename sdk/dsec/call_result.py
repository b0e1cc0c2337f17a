"""What the code of a function call did."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from dsec.result import Result
from dsec_schemas.call_values import load_value
from dsec_schemas.calls import Outcome, Program, take_frame
from dsec_schemas.errors import Error


@dataclass(frozen=True, kw_only=True, repr=False)
class CallResult(Result):
    """After a failed compilation the status is "compile_error", and the streams are the compiler's."""

    completed: bool = False
    """The code ran to its end, `function` returned, and the process exited with 0. Beyond Python, only the last."""
    value: Any = None
    """What `function` returned, if the call completed."""
    files: dict[str, bytes] = field(default_factory=dict)
    """Those of the paths in `fetch` that were regular files when the code ended."""
    compiler: Result | None = None
    """The compiler's own result, for a language that has one."""


class Results:
    """Reads the output of one `Call` operation."""

    def __init__(self, program: Program, runs: int, waited: float) -> None:
        self._program, self._runs, self._waited = program, runs, waited
        self._buffer = bytearray()
        self._compiler: Result | None = None

    def feed(self, data: bytes) -> Iterator[CallResult | Error]:
        self._buffer += data
        while found := take_frame(Outcome, self._buffer):
            outcome, parts = found
            if outcome.problem:
                yield outcome.problem.exception()
                continue
            end = outcome.exit
            assert end
            fields = (end.code, parts[0], parts[1], outcome.truncated, end.duration, end.queued + self._waited)
            if outcome.compiler:
                self._compiler = Result(end.status, *fields)
                if not self._compiler.ok:
                    yield from [CallResult("compile_error", *fields, compiler=self._compiler)] * self._runs
                continue
            value, completed = None, outcome.completed and not self._program.function
            if outcome.completed and self._program.function:
                with contextlib.suppress(ValueError):  # the code has tampered with its answer
                    value, completed = load_value(parts[2]), True
            files = dict(zip(outcome.files, parts[3:], strict=True))
            yield CallResult(
                end.status, *fields, completed=completed, value=value, files=files, compiler=self._compiler
            )
