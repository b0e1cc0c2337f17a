"""A running sandbox, on any backend: it answers requests, carries operations out, and knows when it is idle."""

import asyncio
import contextlib
import logging
import time
from typing import Any, TypeVar

import orjson
from nats.aio.client import Client

from dsec_common.bus import Reply
from dsec_common.event_log import append
from dsec_common.service import background
from dsec_nodeagent.keeper.backend import Runner
from dsec_nodeagent.keeper.ledger import Ledger
from dsec_nodeagent.keeper.lifetime import Lifetime
from dsec_nodeagent.keeper.operation import Operation
from dsec_nodeagent.keeper.pausing import Pausing
from dsec_nodeagent.keeper.recorder import Recorder
from dsec_nodeagent.keeper.violations import Violations
from dsec_nodeagent.network.control import Network
from dsec_schemas import events, operations as ops, wire
from dsec_schemas.errors import Error, InfrastructureError, InvalidRequest, NotFound, QuotaExceeded, Superseded
from dsec_schemas.preview import Preview
from dsec_schemas.sandboxes import LONG_POLL, LONGEST
from dsec_schemas.trajectories import Claim

log = logging.getLogger(__name__)
R = TypeVar("R", bound=ops.Request)

MAX_RUNNING, MAX_FILE_CALLS = 256, 16
"""At once, in one sandbox. More wait their turn."""

ENTRYPOINT = "entrypoint-0"
_TRANSFERS = {"read", "write", "list", "describe", "upload", "download", "diff", "pack", "record"}
"""Operations that need their client to the end, and that are harmless to do again from the start."""
_STREAMS = ("connect", "listen", "watch")
"""Operations that last as long as their client likes, and are no step of the trajectory."""
_ASLEEP = ops.Checkpoint | ops.Sieve | ops.Record
"""Operations that leave a paused sandbox paused."""


def _verdict(grade: Operation) -> bool | None:
    """None unless the value is a `Grade`: a caller may record anything under that name."""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        if isinstance(passed := orjson.loads(b"".join(grade.given.blocks))["passed"], bool):
            return passed
    return None


class Sandbox:
    def __init__(self, sandbox_id: str, order: events.Assigned, runner: Runner, network: Network, nats: Client) -> None:
        self.id, self.order, self._runner, self._nats = sandbox_id, order, runner, nats
        spec = order.spec
        logged = spec.trajectory and spec.backend != "fncall"
        self._recorder = Recorder(nats, order.project, sandbox_id, spec.secrets) if logged else None
        self._network, self._ledger = network, Ledger()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._running, self._file_calls = asyncio.Semaphore(MAX_RUNNING), asyncio.Semaphore(MAX_FILE_CALLS)
        self._use: asyncio.Future[object] | None = None
        self._claim, self._claimant = 0, ""
        self.pausing = Pausing(runner, self.report)
        self.violations = Violations(self.report, self._recorder.redact if self._recorder else bytes)
        self.lifetime: Lifetime | None = None
        self._busy = self._requests = 0
        self._active = time.monotonic()
        self._gone: Error | None = None

    @property
    def idle_for(self) -> float:
        """A running command or an open request is activity. A background job or an entry point is not."""
        return 0 if self._busy else time.monotonic() - self._active

    @property
    def unasked_for(self) -> float:
        """Unlike `idle_for`, this also grows while a spawned command runs that nobody waits for."""
        return 0 if self._requests else time.monotonic() - self._active

    def _activity(self, change: int) -> None:
        self._busy += change
        self._active = time.monotonic()

    async def report(self, kind: type[events.Report], /, **fields: Any) -> None:
        await append(self._nats, self.order.answer(kind, [self.id], **fields))

    async def start_entrypoint(self, argv: list[str]) -> None:
        command = ops.Command(command=argv, timeout=LONGEST, max_output=1 << 20)
        await self._begin(ops.Start(op=ENTRYPOINT, action=command, more_input=True), b"").wait_started()

    def accept(self, model: type[R], payload: bytes) -> tuple[R, bytes]:
        request, data = wire.decode_with_data(model, payload)
        if request.claim is not None and request.claim < self._claim:
            raise Superseded(f"a newer client has claimed sandbox {self.id} by its key")
        return request, data

    async def handle(self, verb: str, payload: bytes) -> Reply:
        self._activity(+1)
        self._requests += 1
        try:
            if self._gone:
                raise self._gone
            return await self._dispatch(verb, payload)
        finally:
            self._requests -= 1
            self._activity(-1)

    async def _dispatch(self, verb: str, payload: bytes) -> Reply:
        match verb:
            case "start":
                return await self._start(*self.accept(ops.Start, payload))
            case "read":
                read, _ = self.accept(ops.Read, payload)
                return await (await self._known(read.op, wake=not read.still_waiting)).read(read)
            case "write":
                write, data = self.accept(ops.Write, payload)
                return await (await self._known(write.op)).write(write, data)
            case "control":
                control, _ = self.accept(ops.Control, payload)
                (await self._known(control.op)).control(control)
            case "release":
                for op_id in self.accept(ops.Release, payload)[0].ops:
                    self._ledger.forget(op_id)
            case "pause":
                self.accept(ops.Request, payload)
                return ops.Pause(freed=await self.pausing.pause())
            case "resume":
                self.accept(ops.Request, payload)
                if not self.pausing.benched:
                    await self.pausing.resume()
            case "processes":
                held = self._ledger.held.values()
                lasting = (op for op in held if op.end is None and not op.ran and (op.pid or op.action.kind == "watch"))
                return ops.Processes(items=[op.running() for op in lasting])
            case "lifetime":
                return self._set_lifetime(self.accept(ops.SetLifetime, payload)[0])
            case "claim":
                return self._hand_over(wire.decode(ops.Takeover, payload).id)
            case _:
                raise InvalidRequest(f"a sandbox has no request {verb!r}")
        return wire.Empty()

    def _set_lifetime(self, request: ops.SetLifetime) -> ops.Life:
        pauses = request.then == "pause" if request.then else bool(self.lifetime and self.lifetime.pauses)
        if request.seconds is not None:
            self.lifetime = Lifetime(request.seconds, pauses)
        left = self.lifetime.left(self.pausing) if self.lifetime else None
        until = None if left is None else round(time.time() + left, 3)
        paused = self.pausing.since is not None
        return ops.Life(left=left, until=until, then="pause" if pauses else "stop", paused=paused)

    async def peek(self) -> Preview:
        """Its changes, for an onlooker: this is no use, no activity and no step, and leaves a paused one paused."""
        if self._gone or self.order.spec.backend != "container":
            raise self._gone or InvalidRequest("only a container's files can be looked at without disturbing it")
        if self.order.spec.is_grader and self.order.spec.secrets:  # its backend could not hide them
            raise InvalidRequest("this grader's files may hold secrets; see them on the page of the graded sandbox")
        op = Operation(ops.Start(op="peek-0", action=ops.Changes(kind="preview")), b"")
        limit = asyncio.get_running_loop().call_later(LONG_POLL, op.cancel)  # it stands still meanwhile
        self._tasks.add(task := asyncio.ensure_future(self._runner.run(op)))
        try:
            await task
        except Error:
            if op.cancelled:
                raise QuotaExceeded(f"listing its changes takes over {LONG_POLL:g} s") from None
            raise
        finally:
            limit.cancel()
            self._tasks.discard(task)
        assert op.taken
        return wire.decode(Preview, b"".join(op.taken.blocks))

    async def _known(self, op_id: str, *, wake: bool = True) -> Operation:
        if not (op := self._ledger.find(op_id)):
            raise NotFound(f"the sandbox has no process {op_id}")
        if wake and op.end is None and not self.pausing.benched and not isinstance(op.action, _ASLEEP):
            await self.pausing.resume()
        return op

    def _hand_over(self, claimant: str) -> Claim:
        if not self._recorder or not self.order.spec.key:
            raise InvalidRequest(f"sandbox {self.id} has no key")
        if claimant != self._claimant:
            self._claim, self._claimant = self._claim + 1, claimant
            for op in list(self._ledger.held.values()):
                if op.action.kind in _TRANSFERS and op.end is None and not op.ran:
                    self._recorder.break_off(op.id)
                    self._ledger.forget(op.id)
        return self._recorder.claim(self._claim)

    async def _start(self, request: ops.Start, data: bytes) -> Reply:
        for op_id in request.settled:
            self._ledger.forget(op_id)
        if op := self._ledger.find(request.op):
            await self._known(op.id)
        else:
            op = self._begin(request, data)
        if request.detach:
            await op.wait_started()
            return ops.Progress(pid=op.pid)
        return await op.read(ops.Read(op=op.id))

    def _begin(self, request: ops.Start, data: bytes) -> Operation:
        action = request.action
        if request.detach and action.kind in ("command", *_STREAMS) and self._running.locked():
            raise QuotaExceeded(f"the sandbox already runs {MAX_RUNNING} commands and connections")
        if (
            isinstance(action, ops.Command)
            and action.shell
            and (not isinstance(action.command, str) or action.pty or data or request.more_input)
        ):
            raise InvalidRequest("a command for a shell is a string, and has no terminal and no input")
        op = self._ledger.held[request.op] = Operation(request, data, self.id)
        if self._recorder and op.id != ENTRYPOINT and action.kind not in _STREAMS:
            self._recorder.begin(request)
        self._tasks.add(task := background(self._carry_out(op)))
        task.add_done_callback(self._tasks.discard)
        return op

    async def _carry_out(self, op: Operation) -> None:
        activity = int(op.command is not None and op.id != ENTRYPOINT)
        self._activity(+activity)
        end: ops.Exit | Error
        try:
            end = await self._run(op)
        except Error as error:
            end = error
        except Exception as error:
            if not self._gone:
                log.exception("operation %s", op.id)
            end = InfrastructureError(f"the node could not run the operation: {error}")
        op.ran = True
        try:
            await self.violations.after(op, end)
            if self._recorder:
                await self._recorder.end(op, op.end or end)
        except Error as error:
            end = error
        op.finish(end)
        self._activity(-activity)
        if len(self._ledger.held) > 2:
            self._ledger.trim()

    async def _run(self, op: Operation) -> ops.Exit:
        action = op.action
        if self.order.spec.key and op.id != ENTRYPOINT:
            self._use = self._use or asyncio.ensure_future(self.report(events.Used))
            await self._use
        if isinstance(action, ops.SetNetwork):
            await self._network.set(action.network)
            return op.done()
        if isinstance(action, ops.Record):
            await op.swallow_input()
            if action.name == "grade" and (passed := _verdict(op)) is not None:
                await self.report(events.Graded, passed=passed)
            return op.done()
        brief = isinstance(action, ops.FileCall) and action.kind != "watch"
        async with self._file_calls if brief else self._running:
            if not isinstance(action, _ASLEEP):
                await self.pausing.resume()
            if self._gone or op.cancelled:
                raise self._gone or NotFound(f"operation {op.id} was cancelled")
            if isinstance(action, ops.CloseShell):
                await self._runner.close_shell(action.shell)
                return op.done()
            return self._network.after(op, await self._runner.run(op))

    def refuse(self, reason: Error) -> None:
        """Fail every operation, now and later, with `reason`."""
        self._gone = reason
        for op in self._ledger.held.values():
            op.holds = None
            if op.end is None and not op.ran:
                op.finish(reason)
                op.cancel()

    async def close(self) -> None:
        """After `refuse`. Returns once nothing of it is left."""
        await self.pausing.close()
        self._runner.kill()
        if self._tasks:
            await asyncio.wait(self._tasks)
        await self._network.close()
        await self._runner.destroy()
