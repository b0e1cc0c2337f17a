"""One rollout, from its program's start to its outcome."""

import asyncio
import contextlib
import logging
from typing import TYPE_CHECKING

from dsec import trajectory
from dsec.channel import Channel
from dsec.connection import Connection
from dsec.sandbox import AsyncSandbox
from dsec_common.changes import Changes
from dsec_rollouts import completions
from dsec_rollouts.port import Port, Refusal, Request, Response
from dsec_rollouts.tools import Once, Tools
from dsec_rollouts.turns import Turns
from dsec_schemas import wire
from dsec_schemas.errors import Error, FileNotFound, InvalidRequest, PermissionDenied, QuotaExceeded
from dsec_schemas.operations import Exit, Record
from dsec_schemas.rollouts import PROGRAM, REWARD, Outcome, Reward, Rollout
from dsec_schemas.trajectories import describe

if TYPE_CHECKING:
    from dsec_rollouts.job import Job

log = logging.getLogger(__name__)

CHECK_INTERVAL = 30.0
"""How often a paused rollout looks whether its sandboxes are still there."""
MAX_DETAIL = 500
_STATUSES = {InvalidRequest: 400, PermissionDenied: 403, FileNotFound: 404, QuotaExceeded: 413}
"""Errors that the program is told of. Any other is the platform's, and ends the rollout."""


class Loop:
    def __init__(self, connection: Connection, job: "Job", rollout: Rollout, resumed: bool) -> None:
        self._connection, self._job, self._rollout, self._resumed = connection, job, rollout, resumed
        self._worker, self._agent = Channel(connection, rollout.worker), Channel(connection, rollout.id)
        self.changes = Changes()
        self.turns = Turns(self._worker, rollout, job.questions, self.changes)
        self._tools = Tools(self._agent)
        self._awake, self._listening = asyncio.Event(), asyncio.Event()
        self._awake.set()
        self._port = Port(self._worker, self._awake)
        self._serving = 0

    async def run(self) -> Outcome:
        """Leaves the agent's sandbox paused, for the trainer to look at or grade."""
        try:
            outcome = await self._judge(await self._run_program())
        except Exception as error:
            cause: BaseException = error
            while isinstance(cause, ExceptionGroup):
                cause = cause.exceptions[0]
            if not isinstance(cause, Error):
                log.exception("rollout %s", self._rollout.id)
            outcome = Outcome(ending="infrastructure_error", detail=str(cause)[:MAX_DETAIL])
            if isinstance(cause, QuotaExceeded) and "out of memory" in str(cause):  # the kernel chose the listener
                outcome = Outcome(ending="oom", detail="the worker ran out of memory")
        finally:
            self.turns.close()
        try:
            await AsyncSandbox(self._connection, self._rollout.id).pause()
        except Error as error:
            if outcome.ending == "finished" and not await self._has_reward():  # and now it cannot be graded
                return Outcome(ending="infrastructure_error", detail=str(error)[:MAX_DETAIL])
        return outcome

    async def _run_program(self) -> Exit:
        assert self._rollout.program
        if self._resumed:
            await self.turns.recover()
        program, tasks = Once(self._worker, PROGRAM, self._rollout.program), set[asyncio.Task[None]]()
        async with asyncio.TaskGroup() as group:
            tasks.add(group.create_task(self._listen(group, tasks)))
            await self._listening.wait()
            await program.launch()
            tasks.add(group.create_task(self._pause_when_alone()))
            while not program.exit:
                await self._awake.wait()
                await program.read(follow=False)
            for task in tasks:
                task.cancel()
        return program.exit

    async def _listen(self, group: asyncio.TaskGroup, tasks: set[asyncio.Task[None]]) -> None:
        async for request in self._port.requests():
            if request:
                self._serving += 1
                tasks.add(task := group.create_task(self._serve(request)))
                task.add_done_callback(tasks.discard)
            else:
                await asyncio.sleep(0)  # each request so far takes its first step
                self.turns.caught_up()
                self._listening.set()

    async def _serve(self, request: Request) -> None:
        with contextlib.ExitStack() as until_answered:
            try:
                response = await self._route(request, until_answered)
            except Refusal as refusal:
                response = Response.error(refusal.status, refusal)
            except (InvalidRequest, PermissionDenied, FileNotFound, QuotaExceeded) as error:
                status = next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
                response = Response.error(status, error)
            await self._awake.wait()
            await self._port.respond(request, response)
        self._serving -= 1
        self.changes.announce()

    async def _route(self, request: Request, until_answered: contextlib.ExitStack) -> Response:
        if request.refusal:
            raise request.refusal
        match request.method, request.path:
            case "POST", "/sandbox/run":
                return await self._tools.run(request, until_answered)
            case "PUT", "/sandbox/file":
                return await self._tools.write(request, until_answered)
            case "GET", "/sandbox/file":
                return await self._tools.read(request)
            case "POST", "/reward":
                wire.decode(Reward, body := bytes(request.body))
                await self._worker.run(Record(name=REWARD), body)
                return Response.of({})
            case "GET", "/v1/models":
                return Response.of(completions.MODELS)
            case "POST", path if path.startswith("/v1/"):
                return await self.turns.ask(request)
        raise Refusal(404, f"there is no {request.method} {request.path[:200]} here")

    @property
    def _only_waits(self) -> bool:
        return 0 < self._serving == self.turns.waiting

    async def _pause_when_alone(self) -> None:
        """Both sandboxes pause while only a trainer can help and there is none, and resume with the first answer."""
        sandboxes = [AsyncSandbox(self._connection, channel.sandbox_id) for channel in (self._worker, self._agent)]
        while True:
            await self.changes.until(lambda: self._only_waits and not self._job.attached, 3600)
            if self._job.attached or not self._only_waits:
                continue
            self._awake.clear()
            await asyncio.gather(*(sandbox.pause() for sandbox in sandboxes))
            while not await self.changes.until(lambda: not self._only_waits, CHECK_INTERVAL):
                await asyncio.gather(self._worker.require_alive(), self._agent.require_alive())
            await asyncio.gather(*(sandbox.resume() for sandbox in sandboxes))
            self._awake.set()

    async def _judge(self, end: Exit) -> Outcome:
        """From the trajectories alone, so that a restart changes no verdict."""
        steps = [step for step, _ in (await trajectory.stored_steps(self._connection, self._rollout.id)).values()]
        commands = [step for step in steps if step.op.startswith("call") and step.call.startswith("run(")]
        if wreck := next((step for step in commands if step.exit and step.exit.status == "crashed"), None):
            return Outcome(ending="crashed", detail=f"the agent's sandbox could not start {wreck.call}"[:MAX_DETAIL])
        if problem := next((step.problem for step in steps if step.problem and step.problem.kind == "Wrecked"), None):
            return Outcome(ending="crashed", detail=problem.message[:MAX_DETAIL])
        if end.status == "timeout":
            return Outcome(ending="timeout", detail="the program ran out of time")
        if end.status == "oom":
            return Outcome(ending="oom", detail="the worker ran out of memory")
        if end.status == "crashed":
            return Outcome(ending="crashed", detail="the worker could not start the program")
        if commands and (last := commands[-1].exit) and last.status == "oom" and not await self._has_reward():
            return Outcome(ending="oom", detail="the agent's sandbox ran out of memory in its last command")
        return Outcome(ending="finished", detail=f"the program exited with {end.code}" if end.code else None)

    async def _has_reward(self) -> bool:
        steps = await trajectory.stored_steps(self._connection, self._rollout.worker)
        return any(step.call == describe(Record(name=REWARD)) for step, _ in steps.values())
