"""A running sandbox, on any backend: it answers requests, carries operations out, and knows when it is idle."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator
from typing import Any, TypeVar

import orjson
from nats.aio.client import Client

from dsec_common.bus import Reply
from dsec_common.changes import Changes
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
from dsec_schemas.errors import Error, InfrastructureError, InvalidRequest, Moving, NotFound, QuotaExceeded, Superseded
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
STREAMS = ("connect", "listen", "watch")
"""Operations that last as long as their client likes, and are no step of the trajectory."""
_ASLEEP = ops.Checkpoint | ops.Sieve | ops.Record
"""Operations that leave a paused sandbox paused."""
_NO_SHELLS: frozenset[str] = frozenset()


def _verdict(grade: Operation) -> bool | None:
    """None unless the value is a `Grade`: a caller may record anything under that name."""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        if isinstance(passed := orjson.loads(b"".join(grade.given.blocks))["passed"], bool):
            return passed
    return None


class Sandbox:
    def __init__(self, sandbox_id: str, order: events.Assigned, runner: Runner, network: Network, nats: Client) -> None:
        self.id, self.order, self.runner, self._nats = sandbox_id, order, runner, nats
        spec = order.spec
        logged = spec.trajectory and spec.backend != "fncall"
        self.recorder = Recorder(nats, order.project, sandbox_id, spec.secrets) if logged else None
        self.network, self.ledger = network, Ledger()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._running, self._file_calls = asyncio.Semaphore(MAX_RUNNING), asyncio.Semaphore(MAX_FILE_CALLS)
        self._use: asyncio.Future[object] | None = None
        self.claim, self.claimant = 0, ""
        self.pausing = Pausing(runner, self.report)
        self.violations = Violations(self.report, self.recorder.redact if self.recorder else bytes)
        self.lifetime: Lifetime | None = None
        self._busy = self._requests = 0
        self.active = time.monotonic()
        self.gone: Error | None = None
        self.used = False
        """Whether the log says so."""
        self.moving: asyncio.Event | None = None
        """While it is leaving or arriving. It then takes no requests, and none of its operations ends."""
        self.watcher: Changes | None = None
        """Told when an operation has ended."""
        self.lost_shells = _NO_SHELLS
        """Those that a move has ended, until each is next used."""

    @contextlib.contextmanager
    def in_transit(self) -> Iterator[None]:
        self.moving = over = asyncio.Event()
        try:
            yield
        finally:
            self.moving = None
            over.set()

    def require_here(self) -> None:
        if self.gone:
            raise type(self.gone)(*self.gone.args)

    def require_settled(self) -> None:
        if self.moving or isinstance(self.gone, Moving):
            raise Moving(f"sandbox {self.id} is moving to another node")

    @property
    def idle_for(self) -> float:
        """A running command or an open request is activity. A background job or an entry point is not."""
        return 0 if self._busy else time.monotonic() - self.active

    @property
    def unasked_for(self) -> float:
        """Unlike `idle_for`, this also grows while a spawned command runs that nobody waits for."""
        return 0 if self._requests else time.monotonic() - self.active

    def _activity(self, change: int) -> None:
        self._busy += change
        self.active = time.monotonic()

    async def report(self, kind: type[events.Report], /, **fields: Any) -> None:
        await append(self._nats, self.order.answer(kind, [self.id], **fields))

    async def start_entrypoint(self) -> None:
        if argv := self.order.root.config.entrypoint + self.order.root.config.cmd:
            command = ops.Command(command=argv, timeout=LONGEST, max_output=1 << 20)
            await self._begin(ops.Start(op=ENTRYPOINT, action=command, more_input=True), b"").wait_started()

    def accept(self, model: type[R], payload: bytes) -> tuple[R, bytes]:
        request, data = wire.decode_with_data(model, payload)
        if request.claim is not None and request.claim < self.claim:
            raise Superseded(f"a newer client has claimed sandbox {self.id} by its key")
        return request, data

    async def handle(self, verb: str, payload: bytes) -> Reply:
        self._activity(+1)
        self._requests += 1
        try:
            self.require_here()
            reply = await self._dispatch(verb, payload)
            self.require_settled()  # or it may leave without what this request did
            return reply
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
                    self.ledger.forget(op_id)
            case "pause":
                self.accept(ops.Request, payload)
                return ops.Pause(freed=await self.pausing.pause())
            case "resume":
                self.accept(ops.Request, payload)
                await self.pausing.lift()
            case "processes":
                held = self.ledger.held.values()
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
        if self.gone or self.order.spec.backend != "container":
            raise self.gone or InvalidRequest("only a container's files can be looked at without disturbing it")
        if self.order.spec.is_grader and self.order.spec.secrets:  # its backend could not hide them
            raise InvalidRequest("this grader's files may hold secrets; see them on the page of the graded sandbox")
        op = Operation(ops.Start(op="peek-0", action=ops.Changes(kind="preview")), b"")
        limit = asyncio.get_running_loop().call_later(LONG_POLL, op.cancel)  # it stands still meanwhile
        self._tasks.add(task := asyncio.ensure_future(self.runner.run(op)))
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
        if not (op := self.ledger.find(op_id)):
            raise NotFound(f"the sandbox has no process {op_id}")
        if wake and op.end is None and not isinstance(op.action, _ASLEEP):
            await self.pausing.lift()
        return op

    def _hand_over(self, claimant: str) -> Claim:
        if not self.recorder or not self.order.spec.key:
            raise InvalidRequest(f"sandbox {self.id} has no key")
        if claimant != self.claimant:
            self.claim, self.claimant = self.claim + 1, claimant
            for op in list(self.ledger.held.values()):
                if op.action.kind in _TRANSFERS and op.end is None and not op.ran:
                    self.recorder.break_off(op.id)
                    self.ledger.forget(op.id)
        return self.recorder.claim(self.claim)

    async def _start(self, request: ops.Start, data: bytes) -> Reply:
        for op_id in request.settled:
            self.ledger.forget(op_id)
        if op := self.ledger.find(request.op):
            await self._known(op.id)
        else:
            op = self._begin(request, data)
        if request.detach:
            await op.wait_started()
            return ops.Progress(pid=op.pid)
        return await op.read(ops.Read(op=op.id))

    def _begin(self, request: ops.Start, data: bytes) -> Operation:
        action = request.action
        if request.detach and action.kind in ("command", *STREAMS) and self._running.locked():
            raise QuotaExceeded(f"the sandbox already runs {MAX_RUNNING} commands and connections")
        if (
            isinstance(action, ops.Command)
            and action.shell
            and (not isinstance(action.command, str) or action.pty or data or request.more_input)
        ):
            raise InvalidRequest("a command for a shell is a string, and has no terminal and no input")
        op = self.ledger.held[request.op] = Operation(request, data, self.id)
        if self.recorder and op.id != ENTRYPOINT and action.kind not in STREAMS:
            self.recorder.begin(request)
        self.carry(op)
        return op

    def carry(self, op: Operation, failure: Error | None = None) -> None:
        self._tasks.add(task := background(self._carry_out(op, failure)))
        task.add_done_callback(self._tasks.discard)

    async def _carry_out(self, op: Operation, failure: Error | None) -> None:
        activity = int(op.command is not None and op.id != ENTRYPOINT)
        self._activity(+activity)
        end: ops.Exit | Error
        try:
            end = failure or await self._run(op)
        except Error as error:
            end = error
        except Exception as error:
            if not self.gone:
                log.exception("operation %s", op.id)
            end = InfrastructureError(f"the node could not run the operation: {error}")
        if self.moving and not self.gone:
            await self.moving.wait()
        if isinstance(self.gone, Moving):  # its next keeper records the step
            return
        op.ran = True
        if op.command and op.command.shell in self.lost_shells and isinstance(end, ops.Exit):
            end.fresh_shell, self.lost_shells = True, self.lost_shells - {op.command.shell}
        try:
            await self.violations.after(op, end)
            if self.recorder:
                await self.recorder.end(op, op.end or end)
        except Error as error:
            end = error
        op.finish(end)
        self._activity(-activity)
        if self.watcher:
            self.watcher.announce()
        if len(self.ledger.held) > 2:
            self.ledger.trim()

    async def _run(self, op: Operation) -> ops.Exit:
        action = op.action
        if op.started and not isinstance(action, ops.Record):  # on its last node
            async with self._running:
                return self.network.after(op, await self.runner.run(op))
        if self.order.spec.key and op.id != ENTRYPOINT and not self.used:
            self._use = self._use or asyncio.ensure_future(self.report(events.Used))
            await self._use
            self.used = True
        if isinstance(action, ops.SetNetwork):
            await self.network.set(action.network)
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
            if self.gone or op.cancelled:
                raise self.gone or NotFound(f"operation {op.id} was cancelled")
            if isinstance(action, ops.CloseShell):
                await self.runner.close_shell(action.shell)
                return op.done()
            return self.network.after(op, await self.runner.run(op))

    def refuse(self, reason: Error) -> None:
        """Fail every operation, now and later, with `reason`."""
        self.gone = reason
        self.pausing.end()
        if self.moving:
            self.moving.set()
        for op in self.ledger.held.values():
            op.holds = None
            if op.end is None and not op.ran:
                op.finish(reason)
                op.cancel()

    async def abandon(self) -> None:
        """One that has never taken a request."""
        self.refuse(NotFound("the sandbox did not start"))
        await self.close()

    async def close(self) -> None:
        """After `refuse`. Returns once nothing of it is left."""
        await self.pausing.close()
        self.runner.kill()
        if self._tasks:
            await asyncio.wait(self._tasks)
        await self.network.close()
        await self.runner.destroy()
