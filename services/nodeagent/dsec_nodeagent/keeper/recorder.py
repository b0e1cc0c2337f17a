"""Writing a sandbox's trajectory, and knowing which of its steps are still open."""

import time
from collections.abc import Mapping

import orjson
from nats.aio.client import Client

from dsec_common.event_log import store
from dsec_nodeagent.keeper.operation import Operation
from dsec_nodeagent.keeper.output import Output
from dsec_schemas import subjects, wire
from dsec_schemas.errors import Error
from dsec_schemas.operations import Command, Exit, Start
from dsec_schemas.trajectories import INLINE, MAX_SANDBOX, Claim, Step, describe, placeholder

PATIENCE = 60.0
MAX_CALL = 500


def _forms(value: str) -> dict[bytes, None]:
    """As it is, in JSON, in a recorded grade (whose output is Latin-1), and in the description of a call."""
    in_json = (orjson.dumps(text)[1:-1] for text in (value, value.encode().decode("latin-1")))
    return dict.fromkeys((value.encode(), *in_json, repr(value)[1:-1].encode()))


class Recorder:
    def __init__(self, nats: Client, project: str, sandbox_id: str, secrets: Mapping[str, str]) -> None:
        self._nats, self._project, self._sandbox_id = nats, project, sandbox_id
        longest_first = sorted(secrets.items(), key=lambda item: -len(item[1]))
        self._secrets = [(form, placeholder(name)) for name, value in longest_first if value for form in _forms(value)]
        self._count = self.logged = 0
        self._running: dict[str, Step] = {}
        self._broken_off: dict[int, Step] = {}

    def redact(self, data: bytes) -> bytes:
        for value, stand_in in self._secrets:
            data = data.replace(value, stand_in)
        return data

    def _kept(self, output: Output) -> bytes:
        """Where its middle was dropped, a secret may have been cut in two: blank out what could be a piece."""
        head, tail = output.kept()
        if len(head) + len(tail) < output.total:
            for value, _ in self._secrets:
                sizes = range(len(value) - 1, 3, -1)
                if size := next((size for size in sizes if head.endswith(value[:size])), 0):
                    head = head[:-size] + b"*" * size
                if size := next((size for size in sizes if tail.startswith(value[-size:])), 0):
                    tail = b"*" * size + tail[size:]
        return head + tail

    def begin(self, request: Start) -> None:
        if request.repeats in self._broken_off:
            index = self._broken_off.pop(request.repeats).index
        else:
            index, self._count = self._count, self._count + 1
        call = self.redact(describe(request.action).encode()).decode()[:MAX_CALL]
        self._running[request.op] = Step(
            index=index,
            op=request.op,
            call=call,
            fingerprint=request.fingerprint,
            concurrent=not (request.detach and isinstance(request.action, Command)),
            started_at=time.time(),
        )

    def break_off(self, op_id: str) -> None:
        if step := self._running.pop(op_id, None):
            self._broken_off[step.index] = step

    def claim(self, number: int) -> Claim:
        running, broken_off = list(self._running.values()), list(self._broken_off.values())
        return Claim(claim=number, steps=self._count, running=running, broken_off=broken_off)

    def go_on(self, claim: Claim, logged: int) -> None:
        """From where another keeper had come to."""
        self._count, self.logged = claim.steps, logged
        self._running = {step.op: step for step in claim.running}
        self._broken_off = {step.index: step for step in claim.broken_off}

    async def end(self, op: Operation, end: Exit | Error) -> None:
        """Returns once the step is in the log."""
        if not (begun := self._running.get(op.id)):
            return
        stdout, stderr = op.outputs
        parts = [
            op.action.__pydantic_serializer__.to_json(op.action, exclude_none=True),
            b"".join(op.given.blocks),
            b"".join(op.taken.blocks) if op.taken else self._kept(stdout),
            self._kept(stderr),
        ]
        step = begun.model_copy()
        step.ended_at = time.time()
        step.truncated = not op.taken and len(parts[2]) + len(parts[3]) < stdout.total + stderr.total
        step.whole, step.whole_input = not op.taken or op.taken.whole, op.given.whole
        if isinstance(end, Exit):
            step.exit = end
        else:
            step.problem = wire.Problem.of(end)
            step.problem.message = self.redact(step.problem.message.encode()).decode()
        if self.logged > MAX_SANDBOX and sum(map(len, parts)) > INLINE:
            step.whole_input &= not parts[1]
            step.whole &= not (parts[2] or parts[3] or op.action.kind == "record")
            parts = [parts[0], b"", b"", b""]
        first, second, third, fourth = map(self.redact, parts)
        step.sizes, body = (len(first), len(second), len(third), len(fourth)), b"".join((first, second, third, fourth))
        self.logged += len(body)
        try:
            if len(body) > INLINE:
                chunks = (body[start : start + wire.CHUNK] for start in range(0, len(body), wire.CHUNK))
                step.blobs, body = [await self._store("blob", chunk) for chunk in chunks], b""
            await self._store("step", wire.encode(step, body))
        finally:
            self._running.pop(op.id, None)

    async def _store(self, kind: str, payload: bytes) -> int:
        return await store(self._nats, subjects.trajectory(self._project, self._sandbox_id, kind), payload, PATIENCE)
