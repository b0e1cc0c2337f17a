"""One `Call` operation: its program is compiled once, and run in a cell of its own for each input."""

import asyncio
import codecs
import time
from collections import deque

from dsec_nodeagent.fncall import files
from dsec_nodeagent.fncall.cell import Run
from dsec_nodeagent.fncall.lane import Lane
from dsec_nodeagent.fncall.languages import recipe_for
from dsec_nodeagent.fncall.pool import Pool
from dsec_nodeagent.fncall.turns import Claim
from dsec_nodeagent.keeper.operation import Operation
from dsec_schemas import wire
from dsec_schemas.calls import MAX_INPUT, Outcome, Program, frame
from dsec_schemas.errors import Error, InfrastructureError, InvalidRequest

ABANDONED = 600.0
"""A call ends when it waits for a client that has been silent this long."""


class Job:
    def __init__(self, pool: Pool, op: Operation, claim: Claim, program: Program, parts: list[bytes]) -> None:
        self._pool, self._op, self._claim, self._program = pool, op, claim, program
        count = len(program.files)
        if len(parts) < 3 + count:
            raise InvalidRequest("a call has its code, its arguments, each of its files, and at least one input")
        self._code, self._arguments = parts[0].removeprefix(codecs.BOM_UTF8), parts[1]
        self._inputs = parts[2 + count :]
        given = list(zip(program.files, parts[2:], strict=False))
        self._recipe = None if program.language == "python" else recipe_for(program.language, self._code)
        if self._recipe:
            code = self._code.replace(b"\r\n", b"\n") if program.language == "bash" else self._code
            given.append((self._recipe.source, code))
        self._tree = files.pack(given)
        self._since = op.received

    async def carry_out(self) -> None:
        if self._recipe and self._recipe.compile and not await self._compile(self._recipe.compile, self._recipe.env):
            return None
        if len(self._inputs) == 1:
            return await self._send(await self._case(self._inputs[0]))
        running: deque[asyncio.Task[Run | Error]] = deque()
        try:
            for stdin in self._inputs:
                running.append(asyncio.create_task(self._case(stdin)))
                if len(running) > 2 * self._pool.room.size:
                    await self._send(await running.popleft())
            while running:
                await self._send(await running.popleft())
        finally:
            self._claim.withdraw()
            await asyncio.gather(*running, return_exceptions=True)
        return None

    async def _compile(self, command: str, env: dict[str, str]) -> bool:
        """Each run then starts with a copy of the directory as the compiler left it."""
        program = self._program
        async with self._pool.container(self._claim, compiler=True) as cell:
            queued = time.monotonic() - self._since
            if (run := await cell.put(self._tree)).ok:
                run = await cell.run(command.split(), env, b"", program.compile_timeout, program.max_output)
            if run.ok:
                self._tree = await cell.pack() or b""
                if not self._tree:
                    run.exit.code, run.completed = 1, False
                    run.stderr += f"dsec: the compiled program and its files exceed {MAX_INPUT:,} bytes\n".encode()
        run.exit.queued, self._since = queued, time.monotonic() - queued
        await self._send(run, compiler=True)
        return run.ok

    async def _case(self, stdin: bytes) -> Run | Error:
        try:
            return await self._run(stdin)
        except InfrastructureError as error:
            return error
        except OSError as error:
            return InfrastructureError(f"the node could not run the call: {error}")

    async def _run(self, stdin: bytes) -> Run:
        program, recipe = self._program, self._recipe
        async with self._pool.container(self._claim) if recipe else self._pool.lane(self._claim) as cell:
            run = await cell.put(self._tree) if self._tree else None
            queued = time.monotonic() - self._since
            if run and not run.ok:
                cell.kill()
            else:
                if recipe:
                    run = await cell.run(recipe.run.split(), recipe.env, stdin, program.timeout, program.max_output)
                else:
                    assert isinstance(cell, Lane)
                    run = await cell.call(program, self._code, self._arguments, stdin)
                await cell.fetch(run, program.fetch)
        run.exit.queued = queued
        return run

    async def _send(self, run: Run | Error, *, compiler: bool = False) -> None:
        """Waits, holding no cell, while the client is behind in reading."""
        op = self._op
        while op.outputs[0].full:
            self._claim.check()
            if time.monotonic() - op.touched > ABANDONED:
                raise InfrastructureError(f"nobody read the call's results for {ABANDONED:g} s")
            await asyncio.sleep(0.005)
        self._claim.check()
        if isinstance(run, Error):
            return op.print(0, frame(Outcome(problem=wire.Problem.of(run)), []))
        outcome = Outcome(
            exit=run.exit, compiler=compiler, truncated=run.truncated, completed=run.completed, files=list(run.files)
        )
        return op.print(0, frame(outcome, [run.stdout, run.stderr, run.value, *run.files.values()]))
