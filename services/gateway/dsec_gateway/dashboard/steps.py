"""Steps of a trajectory as the page shows them: text, of bounded size."""

import contextlib
import itertools
import shlex
from collections import Counter
from typing import Any

from dsec import Grade, InvalidRequest, Step
from dsec.overview import AsyncSight
from dsec.trajectory import Stored
from dsec_schemas import trajectories, wire
from dsec_schemas.fields import KIB, MIB
from dsec_schemas.operations import Sieved

BRIEF, WHOLE = 2 * KIB, 256 * KIB
"""Bytes of each text."""
MAX_STEP = 48 * MIB
MAX_LISTED = 200
GRADE = "record('grade')"


def clip(data: bytes, limit: int) -> str:
    """Its start and its end."""
    if b"\0" in data[:limit] and data.count(b"\0", 0, limit) > 8:
        return f"[binary, {len(data):,} bytes]"
    if len(data) > limit:
        data = data[: limit // 2] + f"\n[{len(data) - limit:,} bytes left out]\n".encode() + data[-limit // 2 :]
    return data.decode(errors="replace")


def kind_of(step: trajectories.Step) -> str:
    """`run`, `files.read`, `record`, `grade` and so on."""
    return "grade" if step.call == GRADE else step.call.partition("(")[0]


def _head(step: trajectories.Step) -> dict[str, Any]:
    if end := step.exit:
        outcome, ok = f"exit {end.code}" if end.status == "exited" else end.status, end.code == 0
    else:
        outcome, ok = step.problem.kind if step.problem else "unknown", False
    return step.model_dump(include={"index", "call", "started_at", "ended_at"}) | {
        "kind": kind_of(step),
        "outcome": "done" if ok and kind_of(step) != "run" else outcome,
        "ok": ok,
        "error": step.problem and step.problem.message,
    }


def _body(step: Step, limit: int) -> dict[str, Any]:
    if step.kind == "record" and (grade := _grade(step, limit)):
        return {"grade": grade, "outcome": "passed" if grade["passed"] else "not passed", "ok": grade["passed"]}
    if step.kind == "sieve":
        with contextlib.suppress(InvalidRequest):  # it failed, and its stderr says why
            return {"preview": wire.decode(Sieved, step.output[0]).preview.model_dump(), "keep": step.action["keep"]}
    command = step.action.get("command", "")
    texts = {"input": step.input, "stdout": step.output[0], "stderr": step.output[1]}
    texts["command"] = (command if isinstance(command, str) else shlex.join(command)).encode()
    return {name: clip(data, limit) for name, data in texts.items()} | {
        "partial": limit < WHOLE and any(len(data) > limit for data in texts.values()),
        "truncated": not step.whole or bool(step.result and step.result.truncated),
    }


def _grade(step: Step, limit: int) -> dict[str, Any] | None:
    """None unless the value is a `Grade`: a caller may record anything under that name."""
    try:
        grade = Grade.from_plain(step.value) if step.call == GRADE else None
        if not grade:
            return None
        worst_first = sorted(grade.tests.items(), key=lambda test: test[1] == "passed")
        return {
            "passed": grade.passed is True,
            "reason": _reason(grade),
            "sealed": grade.sealed,
            "counts": Counter(grade.tests.values()),
            "tests": worst_first[:MAX_LISTED],
            "flagged": list(itertools.islice(grade.flagged.items(), MAX_LISTED)),
            "dropped": [path for path in grade.dropped if path not in grade.flagged][:MAX_LISTED],
            "stdout": clip(grade.stdout_bytes, max(limit, 16 * KIB)),
            "stderr": clip(grade.stderr_bytes, max(limit, 16 * KIB)),
        }
    except (ValueError, LookupError, TypeError, AttributeError):
        return None


def _reason(grade: Grade) -> str:
    counts = Counter(grade.tests.values())
    tests = ", ".join(f"{count:,} {outcome}" for outcome, count in counts.most_common())
    command = f"exited with {grade.exit_code}" if grade.status == "exited" else f"ended with the status {grade.status}"
    if grade.passed or not grade.ok:
        return f"The test command {command}." + (f" Tests: {tests}." if tests else "")
    if not counts:
        return "The test command exited with 0, but left no report with a test in it."
    return f"The test command exited with 0, but its report does not bear that out. Tests: {tests}."


async def brief(sight: AsyncSight, stored: Stored) -> dict[str, Any]:
    """It asks nothing of the cluster: a long body is left for `whole`."""
    step = stored[0]
    return _head(step) | ({"partial": True} if step.blobs else _body(await sight.expand(stored), BRIEF))


async def whole(sight: AsyncSight, stored: Stored) -> dict[str, Any]:
    if (size := sum(stored[0].sizes)) > MAX_STEP:
        raise InvalidRequest(f"this step has {size:,} bytes; read it with `dsec trajectory export {sight.id}`")
    return _head(stored[0]) | _body(await sight.expand(stored), WHOLE)
