"""Fast-forward: answering a restarted program's calls from the trajectory, until it has caught up."""

import hashlib
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

from dsec import trajectory
from dsec.connection import Connection
from dsec.operation import Operation
from dsec_schemas.errors import InfrastructureError, QuotaExceeded, TrajectoryDiverged
from dsec_schemas.operations import Action, Exit, Start
from dsec_schemas.trajectories import MAX_DATA, Claim, Step, describe, placeholder

if TYPE_CHECKING:
    from dsec.channel import Channel


def fingerprint(action: Action, content: bytes | memoryview) -> str:
    """The timeout is left out, since a trainer may give each command what is left of a budget."""
    digest = hashlib.sha256(action.model_dump_json(exclude={"timeout"}, exclude_defaults=True).encode())
    digest.update(content)
    return digest.hexdigest()[:32]


class Recorded(Operation):
    """An operation that has ended. It answers as it did then, and nothing reaches the sandbox."""

    def __init__(
        self, channel: "Channel", request: Start, step: trajectory.Step, end: Exit | None, output: tuple[bytes, bytes]
    ) -> None:
        super().__init__(channel, request.op, request)
        self.step, self._end, self._output, self._start = step, end, output, request

    def from_the_start(self) -> Operation:
        return Recorded(self.channel, self._start, self.step, self._end, self._output)

    def release(self) -> None:
        self.channel.settled.append(self.id)

    async def start(
        self, data: bytes | memoryview = b"", *, more_input: bool = False, detach: bool = False
    ) -> tuple[bytes, bytes]:
        return (b"", b"") if detach else await self.read(follow=False)

    async def read(self, follow: bool) -> tuple[bytes, bytes]:
        if self.step.error:
            raise self.step.error
        if not self.step.whole and self.step.kind in ("read", "download", "list", "diff"):
            raise QuotaExceeded(f"{self.step.call} cannot be replayed: the log keeps at most {MAX_DATA:,} bytes of it")
        self.exit, self.truncated = self._end, bool(self.step.result and self.step.result.truncated)
        return self._output

    async def write(self, data: memoryview, close: bool = False) -> bool:
        return True

    async def control(self, **fields: object) -> None:
        pass


class Replay:
    def __init__(self, steps: list[tuple[Step, bytes]], broken_off: set[int], secrets: Mapping[str, str]) -> None:
        self._steps = steps[::-1]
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

    def restore(self, data: bytes) -> bytes:
        for name, value in self._secrets.items():
            data = data.replace(placeholder(name), value.encode())
        return data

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
        stored = step, _ = self._take(request)
        if step.index in self._broken_off and step.ended_at is None:
            request.repeats = step.index
            return None
        request.op = step.op
        if step.ended_at is None:
            return Operation(channel, step.op, request)
        whole = await trajectory.expand(channel.connection, channel.sandbox_id, stored)
        stdout, stderr = (whole.result.stdout_bytes, whole.result.stderr_bytes) if whole.result else (b"", b"")
        return Recorded(channel, request, whole, step.exit, (self.restore(stdout), self.restore(stderr)))
