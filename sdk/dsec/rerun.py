"""Running a trajectory again in a fresh sandbox, to see where its results first differ."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter

from dsec import files
from dsec.connection import abandon
from dsec.result import Result
from dsec.sandbox import AsyncSandbox
from dsec.trajectory import Step
from dsec_schemas.errors import Error, InfrastructureError, InvalidRequest, NotFound
from dsec_schemas.images import pinned
from dsec_schemas.operations import AnyAction
from dsec_schemas.trajectories import placeholder

if TYPE_CHECKING:
    from dsec.client import AsyncClient

_SAME = ("backend", "cpu", "memory", "disk", "pids", "qos", "network", "protect", "user", "cwd", "login", "entrypoint")
_WITHOUT_EFFECT = ("record", "fork", "sieve", "pack", "screenshot")
_ACTION: TypeAdapter[AnyAction] = TypeAdapter(AnyAction)
SLACK = 2.0
"""A step that was ended from outside gets its own duration and this much more."""


@dataclass(frozen=True)
class Source:
    """How a sandbox was made, and its steps, after those that its ancestors took before they forked."""

    image: str
    options: dict[str, Any]
    env: list[str]
    secrets: list[str]
    """Only the names: no log shows a variable's value."""
    steps: list[tuple[str, Step]]


@dataclass(frozen=True)
class Repeat:
    sandbox: str
    """Whose step it was."""
    step: Step
    differences: dict[str, tuple[object, object]]
    """For each part of the result that differs: what it was, and what it is now."""


async def find_source(client: "AsyncClient", sandbox_id: str) -> Source:
    steps = [(sandbox_id, step) async for step in client.trajectory(sandbox_id)]
    order = None
    async with contextlib.aclosing(client.events(sandbox=sandbox_id)) as events:
        async for event in events:
            if event["type"] in ("assigned", "summary") and "root" in event:
                order = event
                break
    if not order:
        raise NotFound(f"the event log does not show sandbox {sandbox_id} starting")
    spec, digests = order["spec"], order["root"]["digests"]
    if not spec["trajectory"]:
        raise InvalidRequest(f"sandbox {sandbox_id} was created with trajectory=False")
    if origin := spec.get("origin"):
        parent = await find_source(client, origin["sandbox"])
        for position, (_, step) in enumerate(parent.steps):
            if step.kind == "fork" and step.result and step.result.stdout == origin["checkpoint"]:
                return Source(parent.image, parent.options, parent.env, parent.secrets, parent.steps[:position] + steps)
        raise NotFound(f"the trajectory of {origin['sandbox']} no longer shows the fork that made {sandbox_id}")
    image, *layers = (pinned(name, digests[name]) for name in (spec["image"], *spec["layers"]))
    options = {name: spec[name] for name in _SAME if name in spec} | {"layers": layers}
    return Source(image, options, list(spec["env"]), list(spec["secrets"]), steps)


def _cut_off(step: Step) -> bool:
    """It may have been ended by a signal, a cancellation or the sandbox's stop, which are not steps."""
    if step.result:
        return step.result.status == "signaled"
    return isinstance(step.error, InfrastructureError) or type(step.error) is NotFound


class Rerun:
    def __init__(self, sandbox: AsyncSandbox, secrets: Mapping[str, str]) -> None:
        self._sandbox = sandbox
        self._secrets = [(placeholder(name).decode(), value) for name, value in secrets.items()]

    def _restore(self, value: Any) -> Any:
        """Put the secrets back."""
        if isinstance(value, dict):
            return {name: self._restore(item) for name, item in value.items()}
        if isinstance(value, list):
            return [self._restore(item) for item in value]
        for stand_in, secret in self._secrets:
            if isinstance(value, bytes):
                value = value.replace(stand_in.encode(), secret.encode())
            elif isinstance(value, str):
                value = value.replace(stand_in, secret)
        return value

    def _parts(self, step: Step, outcome: Result | Error | None) -> dict[str, object]:
        """What should not change from run to run. File times do, so a listing gives the rest and a tree nothing."""
        if not isinstance(outcome, Result):
            return {"error": type(outcome).__name__}
        parts: dict[str, object] = {"error": None, "status": outcome.status, "exit_code": outcome.exit_code}
        if step.kind in ("list", "stat"):
            entries = files._entries(outcome.stdout_bytes) if step.whole else ()
            return parts | {"entries": [(one.name, one.type, one.mode, one.is_dir or one.size) for one in entries]}
        if step.kind in ("download", "describe") or (step.kind == "read" and not step.whole):
            return parts
        return parts | {"stdout": self._restore(outcome.stdout_bytes), "stderr": self._restore(outcome.stderr_bytes)}

    async def _repeat(self, sandbox_id: str, step: Step) -> Repeat:
        if step.kind == "redacted" or (not step.whole and step.kind in ("command", "write", "upload")):
            raise InvalidRequest(f"step {step.index}, {step.call}, cannot be run again: the log has only a part of it")
        action: AnyAction = _ACTION.validate_python(self._restore(step.action))
        outcome: Result | Error
        try:
            async with asyncio.timeout(step.ended_at - step.started_at + SLACK if _cut_off(step) else None):
                outcome = await self._sandbox._channel.run(action, self._restore(step.input))
        except TimeoutError:
            return Repeat(sandbox_id, step, {})
        except InfrastructureError:
            raise
        except Error as error:
            outcome = error
        if not step.result and _cut_off(step):
            return Repeat(sandbox_id, step, {})
        then, now = self._parts(step, step.result or step.error), self._parts(step, outcome)
        return Repeat(sandbox_id, step, {n: (then[n], now[n]) for n in then if n in now and then[n] != now[n]})

    async def steps(self, steps: list[tuple[str, Step]]) -> AsyncGenerator[Repeat, None]:
        """Each step as it ends. One starts once those have ended that had ended before it, so overlaps are kept."""
        under_way: list[tuple[Step, asyncio.Task[Repeat]]] = []
        try:
            for sandbox_id, step in steps:
                if step.kind not in _WITHOUT_EFFECT:
                    while under_way and under_way[0][0].ended_at <= step.started_at:
                        yield await under_way[0][1]
                        del under_way[0]
                    under_way.append((step, asyncio.create_task(self._repeat(sandbox_id, step))))
                    under_way.sort(key=lambda pair: pair[0].ended_at)
            for step, task in under_way:
                if step.result or not _cut_off(step):  # else it ran until the sandbox was stopped
                    yield await task
        finally:
            for _, task in under_way:
                abandon(task)
