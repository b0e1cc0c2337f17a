"""The client's side of a sandbox's operations: see `dsec_schemas.operations`."""

import asyncio
import itertools
from collections.abc import Mapping
from typing import TypeVar

from dsec.connection import Connection
from dsec.operation import Operation
from dsec.replay import Replay, fingerprint, skipped_by_replay
from dsec.result import Result
from dsec_schemas import subjects, wire
from dsec_schemas.errors import InvalidRequest, Moving, NotFound, SandboxLost
from dsec_schemas.fields import new_id
from dsec_schemas.operations import (
    Action,
    Connect,
    Request,
    Start,
    Takeover,
)
from dsec_schemas.sandboxes import LONG_POLL, Get, Info
from dsec_schemas.trajectories import Claim

M = TypeVar("M", bound=wire.Model)
Data = str | bytes | bytearray | memoryview


def as_bytes(data: Data) -> memoryview:
    try:
        return memoryview(data.encode() if isinstance(data, str) else data).cast("B")
    except (TypeError, UnicodeError) as error:
        raise InvalidRequest(f"data must be bytes or valid text: {error}") from None


class Channel:
    """Requests to the keeper of one sandbox."""

    def __init__(self, connection: Connection, sandbox_id: str, claim: int | None = None) -> None:
        self.connection, self.sandbox_id = connection, sandbox_id
        self.claim = claim
        """None unless the handle was made with the sandbox's key."""
        self.replay: Replay | None = None
        self.shells, self.forks = itertools.count(), itertools.count()
        self.settled: list[str] = []

    @property
    def replayable(self) -> bool:
        """Whether a replay would repeat a call that is made now."""
        return self.claim is not None and not skipped_by_replay.get()

    async def info(self) -> Info:
        return await self.connection.lifecycle("get", Get(id=self.sandbox_id), Info)

    async def require_alive(self) -> Info:
        info = await self.info()
        if info.ending == "lost":
            raise SandboxLost(info.detail)
        if info.ending:
            raise NotFound(f"sandbox {info.id} has ended ({info.detail or info.ending})")
        return info

    async def ask(
        self, verb: str, request: wire.Model, reply: type[M], data: bytes | memoryview = b""
    ) -> tuple[M, bytes]:
        if self.claim is not None and isinstance(request, Request):
            request.claim = self.claim
        subject = subjects.sandbox(self.connection.project, self.sandbox_id, verb)
        payload, pause = wire.encode(request, data), 0.02
        while True:
            answer = await self.connection.send(subject, payload, LONG_POLL + 2, self.require_alive)
            try:
                return wire.decode_reply(reply, answer)
            except Moving:  # its keeper gives up a move that stalls
                await asyncio.sleep(pause := min(1.5 * pause, 0.25))

    async def operation(self, action: Action, content: bytes | memoryview = b"") -> Operation:
        """A new operation; or, in a replay, the one that this call began before. `content` stands for its input."""
        request = Start(op=await self.connection.operation_id(), action=action)
        if self.replayable and not isinstance(action, Connect):
            request.fingerprint = fingerprint(action, content)
            if self.replay and (earlier := await self.replay.match(self, request)):
                return earlier
        return Operation(self, request.op, request)

    async def run(self, action: Action, stdin: Data | None = None) -> Result:
        data = as_bytes(b"" if stdin is None else stdin)
        with await self.operation(action, data) as op:
            return await op.run(data)

    async def take_over(self, secrets: Mapping[str, str]) -> None:
        """Shut earlier handles out, and get ready to repeat their calls."""
        try:
            claim, _ = await self.ask("claim", Takeover(id=new_id()), Claim)
            self.claim = claim.claim
        except (NotFound, SandboxLost):
            claim = None
        self.replay = await Replay.load(self.connection, self.sandbox_id, claim, secrets)
