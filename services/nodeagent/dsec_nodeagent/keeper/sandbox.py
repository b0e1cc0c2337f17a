"""A running sandbox: it answers operations, and knows when it is idle."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from dsec_common.bus import Reply
from dsec_common.service import background
from dsec_nodeagent.keeper.backend import Runner
from dsec_nodeagent.keeper.ledger import Ledger
from dsec_nodeagent.keeper.operation import Operation
from dsec_schemas import wire
from dsec_schemas.errors import Error, InfrastructureError, InvalidRequest, NotFound, QuotaExceeded
from dsec_schemas.operations import Command, Control, FileCall, Progress, Read, Release, Start, Write

log = logging.getLogger(__name__)

MAX_RUNNING, MAX_FILE_CALLS = 256, 16
"""At once, in one sandbox. More commands and file calls wait their turn."""

ENTRYPOINT = "entrypoint-0"


class Sandbox:
    def __init__(self, runner: Runner, first_use: Callable[[], Awaitable[object]] | None) -> None:
        self.runner = runner
        self._first_use = first_use
        self._use: asyncio.Future[object] | None = None
        self._ledger = Ledger()
        self._tasks: set[asyncio.Task[None]] = set()
        self._running, self._file_calls = asyncio.Semaphore(MAX_RUNNING), asyncio.Semaphore(MAX_FILE_CALLS)
        self._busy = 0
        self._active = time.monotonic()
        self._gone: Error | None = None

    @property
    def idle_for(self) -> float:
        """A running command or an open request is activity. A background job or an entry point is not."""
        return 0 if self._busy else time.monotonic() - self._active

    def _activity(self, change: int) -> None:
        self._busy += change
        self._active = time.monotonic()

    async def start_entrypoint(self, argv: list[str]) -> None:
        command = Command(command=argv, timeout=30 * 86400, max_output=1 << 20)
        await self._begin(Start(op=ENTRYPOINT, action=command, more_input=True), b"").wait_started()

    async def handle(self, verb: str, payload: bytes) -> Reply:
        self._activity(+1)
        try:
            if self._gone:
                raise self._gone
            return await self._dispatch(verb, payload)
        finally:
            self._activity(-1)

    async def _dispatch(self, verb: str, payload: bytes) -> Reply:
        match verb:
            case "start":
                return await self._start(*wire.decode_with_data(Start, payload))
            case "read":
                read = wire.decode(Read, payload)
                return await self._known(read.op).read(read)
            case "write":
                write, data = wire.decode_with_data(Write, payload)
                return await self._known(write.op).write(write, data)
            case "control":
                control = wire.decode(Control, payload)
                self._known(control.op).control(control)
            case "release":
                release = wire.decode(Release, payload)
                for op_id in release.ops:
                    self._ledger.forget(op_id)
                if release.shell:
                    await self.runner.close_shell(release.shell)
            case _:
                raise InvalidRequest(f"a sandbox has no operation {verb!r}")
        return wire.Empty()

    def _known(self, op_id: str) -> Operation:
        if not (op := self._ledger.find(op_id)):
            raise NotFound(f"the sandbox has no process {op_id}")
        return op

    async def _start(self, request: Start, data: bytes) -> Reply:
        for op_id in request.settled:
            self._ledger.forget(op_id)
        op = self._ledger.find(request.op) or self._begin(request, data)
        if request.detach:
            await op.wait_started()
            return Progress()
        return await op.read(Read.model_construct(op=op.id, offsets=(0, 0), follow=False))

    def _begin(self, request: Start, data: bytes) -> Operation:
        action = request.action
        if request.detach and not isinstance(action, FileCall) and self._running.locked():
            raise QuotaExceeded(f"the sandbox already runs {MAX_RUNNING} commands and connections")
        if (
            isinstance(action, Command)
            and action.shell
            and (not isinstance(action.command, str) or action.pty or data or request.more_input)
        ):
            raise InvalidRequest("a command for a shell is a string, and has no terminal and no input")
        op = self._ledger.held[request.op] = Operation(request, data)
        self._tasks.add(task := background(self._carry_out(op)))
        task.add_done_callback(self._tasks.discard)
        return op

    async def _carry_out(self, op: Operation) -> None:
        activity = int(op.command is not None and op.id != ENTRYPOINT)
        self._activity(+activity)
        try:
            if self._first_use and op.id != ENTRYPOINT:
                self._use = self._use or asyncio.ensure_future(self._first_use())
                await self._use
            async with self._file_calls if isinstance(op.action, FileCall) else self._running:
                if self._gone or op.cancelled:
                    raise self._gone or NotFound(f"operation {op.id} was cancelled")
                op.finish(await self.runner.run(op))
        except Error as error:
            op.finish(error)
        except Exception as error:
            if not self._gone:
                log.exception("operation %s", op.id)
            op.finish(InfrastructureError(f"the node could not run the operation: {error}"))
        finally:
            self._activity(-activity)
            if len(self._ledger.held) > 2:
                self._ledger.trim()

    def refuse(self, reason: Error) -> None:
        """Fail every operation, now and later, with `reason`."""
        self._gone = reason
        for op in self._ledger.held.values():
            if op.end is None:
                op.finish(reason)
                op.cancel()

    async def close(self) -> None:
        """After `refuse`. Returns once nothing of it is left."""
        self.runner.kill()
        if self._tasks:
            await asyncio.wait(self._tasks)
        await self.runner.destroy()
