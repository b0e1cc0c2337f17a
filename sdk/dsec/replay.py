"""Fast-forward: answering a restarted program's calls from the trajectory, until it has caught up."""

import hashlib
import json
import math
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING

from dsec import trajectory
from dsec.connection import Connection
from dsec.operation import Operation
from dsec_schemas import wire
from dsec_schemas.errors import InfrastructureError, QuotaExceeded, TrajectoryDiverged
from dsec_schemas.operations import Action, Start
from dsec_schemas.trajectories import Claim, Step, describe, placeholder

if TYPE_CHECKING:
    from dsec.channel import Channel


skipped_by_replay = ContextVar("skipped_by_replay", default=False)
"""True inside a function whose value is being recorded."""


def fingerprint(action: Action, content: bytes | memoryview) -> str:
    """The timeout is left out, since a trainer may give each command what is left of a budget."""
    wire.encode(action)  # refuses text that cannot be sent
    digest = hashlib.sha256(action.model_dump_json(exclude={"timeout"}, exclude_defaults=True).encode())
    digest.update(content)
    return digest.hexdigest()[:32]


class Recorded(Operation):
    """An operation that has ended. It answers as it did then, and nothing reaches the sandbox."""

    def __init__(
        self, channel: "Channel", request: Start, step: trajectory.Step, logged: Step, secrets: Mapping[str, str]
    ) -> None:
        super().__init__(channel, request.op, request)
        self.step, self._logged, self._secrets, self._start = step, logged, secrets, request
        self._unread = any(step.output)

    def from_the_start(self) -> Operation:
        return Recorded(self.channel, self._start, self.step, self._logged, self._secrets)

    def _restore(self, data: bytes, spell: Callable[[str], str] = str) -> bytes:
        for name, value in self._secrets.items():
            data = data.replace(placeholder(name), spell(value).encode())
        return data

    def value(self) -> bytes:
        """A record's JSON."""
        return self._restore(self.step.input, lambda secret: json.dumps(secret)[1:-1])

    def release(self) -> None:
        self.channel.settled.append(self.id)

    async def start(
        self, data: bytes | memoryview = b"", *, more_input: bool = False, detach: bool = False
    ) -> tuple[bytes, bytes]:
        return (b"", b"") if detach else await self.read(follow=False)

    async def read(self, follow: bool) -> tuple[bytes, bytes]:
        if not self._logged.whole:
            raise QuotaExceeded(f"{self.step.call} cannot be replayed: it was too large for the log")
        if self.step.error and not self._unread:  # what it printed comes first
            raise self.step.error
        self._unread = False
        self.exit, self.truncated = self._logged.exit, self._logged.truncated
        return self._restore(self.step.output[0]), self._restore(self.step.output[1])

    async def write(self, data: memoryview, close: bool = False) -> bool:
        return True

    async def control(self, **fields: object) -> None:
        pass


def _failed_record(step: Step) -> bool:
    """Its function left no value, so a replay calls that again, unless it finds the value of a later try."""
    return step.problem is not None and step.call.startswith("record(")


class Replay:
    def __init__(self, steps: list[tuple[Step, bytes]], broken_off: set[int], secrets: Mapping[str, str]) -> None:
        self._failed = {step.fingerprint for step, _ in steps if _failed_record(step)}
        self._steps = [stored for stored in reversed(steps) if not _failed_record(stored[0])]
        """Those still to come, the next one last."""
        self._broken_off, self._secrets = broken_off, secrets
        self.ended = False

    @classmethod
    async def load(
        cls, connection: Connection, sandbox_id: str, claim: Claim | None, secrets: Mapping[str, str]
    ) -> "Replay":
        """Call after the claim: a step that ends in between is then in both, and never in neither."""
        known = {step.index: (step, b"") for step in claim.running + claim.broken_off} if claim else {}
        if not claim or claim.steps:
            known |= await trajectory.stored_steps(connection, sandbox_id)
        if claim and len(known) < claim.steps:
            raise InfrastructureError(f"the trajectory of {sandbox_id} has lost steps, so it cannot be replayed")
        steps = [known[index] for index in sorted(known) if known[index][0].fingerprint]
        replay = cls(steps, {step.index for step in claim.broken_off} if claim else set(), secrets)
        replay.ended = claim is None
        return replay

    @property
    def caught_up(self) -> bool:
        return not self._steps

    def _take(self, request: Start) -> tuple[Step, bytes]:
        """The next step, or one that was under way at the same time: threads may come in another order."""
        expected, overlaps_until = self._steps[-1][0], math.inf
        for position in reversed(range(len(self._steps))):
            step = self._steps[position][0]
            if step.started_at > overlaps_until or (step is not expected and not expected.concurrent):
                break
            if step.fingerprint == request.fingerprint:
                return self._steps.pop(position)
            overlaps_until = min(overlaps_until, step.ended_at or math.inf)
        called = describe(request.action)[: max(500, len(expected.call))]
        note = " (the input differs)" if called == expected.call else ""
        raise TrajectoryDiverged(f"step {expected.index} was\n  {expected.call}\nbut this call is\n  {called}{note}")

    async def match(self, channel: "Channel", request: Start) -> Operation | None:
        """The operation that this call began before. None if it is to run now."""
        if self.caught_up:
            return None
        try:
            stored = step, _ = self._take(request)
        except TrajectoryDiverged:
            if request.fingerprint not in self._failed:
                raise
            request.fingerprint = None
            return None
        if step.index in self._broken_off and step.ended_at is None:
            request.repeats = step.index
            return None
        request.op = step.op
        if step.ended_at is None:
            return Operation(channel, step.op, request)
        whole = await trajectory.expand(channel.connection, channel.sandbox_id, stored)
        return Recorded(channel, request, whole, step, self._secrets)
