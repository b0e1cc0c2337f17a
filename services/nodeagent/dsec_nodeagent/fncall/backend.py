"""The `fncall` backend: a pool, as the keeper sees it."""

import contextlib
import os
import traceback
from collections.abc import Callable

from pydantic import PositiveInt
from pydantic_settings import BaseSettings, SettingsConfigDict

from dsec_nodeagent.fncall.job import ABANDONED, Job
from dsec_nodeagent.fncall.pool import Pool
from dsec_nodeagent.fncall.turns import Claim, Places
from dsec_nodeagent.keeper.backend import Host
from dsec_nodeagent.keeper.operation import Operation
from dsec_schemas import wire
from dsec_schemas.calls import MAX_INPUT, Program, take_frame
from dsec_schemas.errors import Error, InvalidRequest
from dsec_schemas.events import Assigned
from dsec_schemas.operations import Call, Exit


class CallSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="DSEC_")

    max_calls: PositiveInt = 2 * len(os.sched_getaffinity(0))
    """Calls that run at once. More would slow each other into timeouts; fewer leave cores idle."""


class PoolRunner:
    def __init__(self, pool: Pool, large_inputs: Places) -> None:
        self._pool, self._large_inputs = pool, large_inputs
        self._claims: set[Claim] = set()

    async def run(self, op: Operation) -> Exit:
        if not isinstance(op.action, Call):
            raise InvalidRequest("a pool runs only function calls")
        if op.action.size > MAX_INPUT:
            raise InvalidRequest(f"the call has {op.action.size:,} bytes; the limit is {MAX_INPUT:,}")
        claim = Claim()
        op.started, op.on_cancel = True, claim.withdraw
        if not op.input.ended:
            op.changes.announce()
        with contextlib.ExitStack() as stack:
            self._claims.add(claim)
            stack.callback(self._claims.discard, claim)
            if op.action.size > wire.CHUNK:  # it waits at its client, not in this process's memory
                await self._large_inputs.enter(self._pool, claim)
                stack.callback(self._large_inputs.leave)
            try:
                await Job(self._pool, op, claim, *await _receive(op, op.action.size, claim)).carry_out()
            except Error as error:
                traceback.clear_frames(error.__traceback__)  # the operation keeps its error, which would keep the input
                raise
        return op.done()

    async def close_shell(self, name: str) -> None:
        pass

    async def pause(self) -> int:
        raise InvalidRequest("a pool cannot be paused; it ends by itself when idle")

    async def resume(self) -> None:
        pass

    def kill(self) -> None:
        for claim in self._claims:
            claim.withdraw()
        self._pool.kill()

    async def destroy(self) -> None:
        await self._pool.destroy()


async def _receive(op: Operation, size: int, claim: Claim) -> tuple[Program, list[bytes]]:
    data = op.input.pending[:]
    if not op.input.ended:
        with open(os.memfd_create("call"), "rb", buffering=0) as file, claim.ending_by(op.changes.announce):
            op.input.connect(os.dup(file.fileno()))
            await op.changes.until(lambda: op.input.ended or claim.withdrawn or file.tell() > size, ABANDONED)
            op.input.close()
            file.seek(0)
            data = bytearray(file.readall())
    if len(data) != size or not (found := take_frame(Program, data)) or data:
        raise InvalidRequest("a call's input is one whole frame, of the size that it stated")
    return found


class Pools:
    """All of a keeper's pools take turns in one room."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._room = Places(CallSettings().max_calls)
        self._large_inputs = Places(2 * self._room.size)

    async def create(self, sandbox_id: str, order: Assigned, lose: Callable[[str], None]) -> PoolRunner:
        return PoolRunner(Pool(self._host, sandbox_id, order, self._room), self._large_inputs)
