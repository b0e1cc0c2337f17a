"""Whether a task's reward means anything: its reference solution must pass, and doing nothing must fail."""

from dataclasses import dataclass

from pydantic import ConfigDict

from dsec.client import AsyncClient
from dsec.grading import Grade, Mode
from dsec.result import Result
from dsec_schemas import wire
from dsec_schemas.fields import Environment, Size
from dsec_schemas.images import Reference


class Task(wire.Model):
    model_config = ConfigDict(extra="forbid")

    image: Reference
    solution: str
    """A shell script that solves it."""
    test: str
    """The command that grades it."""
    name: str | None = None
    layers: list[Reference] = []
    test_layers: list[Reference] = []
    setup: str | None = None
    """A shell script that runs before the baseline."""
    keep: list[str] = []
    junit: str | None = None
    require: list[str] = []
    allow: list[str] = []
    mode: Mode = "sealed"
    cwd: str | None = None
    env: Environment = {}
    user: str | None = None
    login: bool = False
    network: list[str] = []
    memory: Size | None = None
    timeout: float = 600


@dataclass(frozen=True)
class Checked:
    faults: list[str]
    """Empty if the task is sound."""
    reference: Grade | None = None
    empty: Grade | None = None


def _last_words(result: Result) -> str:
    lines = (result.stderr.strip() or result.stdout.strip()).splitlines()
    return f"{result.status} with {result.exit_code}" + "".join(f": {line[:200]}" for line in lines[-1:])


def _why_failed(grade: Grade, task: Task) -> str:
    bad = [f"{name} {outcome}" for name, outcome in grade.tests.items() if outcome != "passed"]
    causes = [", ".join(bad[:5]) or ("no test was reported" if grade.ok else _last_words(grade))]
    if grade.flagged:
        causes.append(f"grading dropped {', '.join(list(grade.flagged)[:5])}, which `allow` can name")
    if outside := [path for path in grade.dropped if path not in grade.flagged]:
        causes.append(f"outside `keep` {task.keep}: {', '.join(outside[:5])}")
    return "; ".join(causes)


async def check(client: AsyncClient, task: Task) -> Checked:
    """Grade an untouched sandbox, and another in which the reference solution has run."""
    options = task.model_dump(include={"layers", "cwd", "env", "user", "login", "network", "memory"})
    grading = task.model_dump(include={"keep", "junit", "require", "allow", "mode", "timeout"})

    async def attempt(solution: str | None) -> Grade | str:
        async with client.create(task.image, **options) as sandbox:
            if task.setup and not (done := await sandbox.run(task.setup, timeout=task.timeout)).ok:
                return f"the set-up {_last_words(done)}"
            await sandbox.baseline()
            if solution is not None and not (done := await sandbox.run(solution, timeout=task.timeout)).ok:
                return f"the reference solution {_last_words(done)}"
            return await sandbox.grade(task.test, layers=task.test_layers, **grading)

    if isinstance(empty := await attempt(None), str):
        return Checked([empty])
    faults = ["the tests pass with no solution"] if empty.passed else []
    if isinstance(reference := await attempt(task.solution), str):
        return Checked([*faults, reference], None, empty)
    if not reference.passed:
        faults.append(f"the reference solution fails: {_why_failed(reference, task)}")
    return Checked(faults, reference, empty)
