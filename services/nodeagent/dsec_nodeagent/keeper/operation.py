"""One operation, as its client sees it: input, output and an end, behind requests that may be repeated."""

import asyncio
import os
import time
from collections.abc import Callable

from dsec_common.changes import Changes
from dsec_nodeagent.keeper.output import WINDOW, Copy, Output
from dsec_nodeagent.keeper.pipes import Input, Source
from dsec_schemas import wire
from dsec_schemas.errors import Error, NotFound
from dsec_schemas.events import ViolationKind
from dsec_schemas.operations import Command, Connect, Control, Exit, Progress, Read, Running, Start, Write, Written
from dsec_schemas.sandboxes import LONG_POLL

HOLD = 30.0
"""How long a command waits for a reader that has fallen behind, before the middle of its output is dropped."""

MAX_LISTED = 3000
_END_OF_TRANSMISSION = b"\x04"


class Operation:
    def __init__(self, request: Start, data: bytes, sandbox_id: str = "") -> None:
        self.id, self.action, self.sandbox_id = request.op, request.action, sandbox_id
        self.command = request.action if isinstance(request.action, Command) else None
        self.changes = Changes()
        self.received = self.touched = time.monotonic()
        self.outputs = [Output(self.command.max_output if self.command else 0) for _ in range(2)]
        self.given = Copy()
        self.taken = None if isinstance(self.action, Command | Connect) else Copy()
        """The input, and the output that `outputs` does not keep, for the trajectory."""
        self.violations: list[tuple[ViolationKind, str]] = []
        self.holds: object = None
        """What is to last for as long as the operation is held."""
        self.input = Input(b"", False, self.changes.announce)
        self._feed(data, not request.more_input)
        self.started = self.cancelled = self.ran = False
        self.spawned = request.detach
        self.pid: int | None = None
        """Of a spawned command, inside the sandbox."""
        self.end: Exit | Error | None = None
        # Whatever runs the operation sets these three.
        self.sources: dict[int, Source] = {}
        self.on_control: Callable[[Control], None] = lambda _: None
        self.on_cancel: Callable[[], None] = lambda: None
        self.last: dict[str, int] = {}
        self._hold: asyncio.TimerHandle | None = None
        if request.detach or not self.command:
            self._follow((0, 0))

    def attach(self, stream: int, source: Source) -> None:
        self.sources[stream] = source
        source.sink = lambda data: self.print(stream, data)

    def print(self, stream: int, data: bytes) -> None:
        merged = self.command and self.command.merge_stderr
        output = self.outputs[0 if merged else stream]
        output.append(data)
        if self.taken and stream == 0:
            self.taken.append(data)
        if output.full and stream in self.sources:
            self.sources[stream].pause()
            if self.command and not self._hold:
                self._hold = asyncio.get_running_loop().call_later(HOLD, self._follow, None)
        if output.unread is not None:
            self.changes.announce()

    def _follow(self, offsets: tuple[int, int] | None) -> None:
        for stream, output in enumerate(self.outputs):
            output.follow(offsets[stream] if offsets else None)
        if self._hold:
            self._hold.cancel()
            self._hold = None
        for source in self.sources.values():
            source.resume()

    async def swallow_input(self) -> None:
        """Take all the input, for the trajectory's sake alone."""
        self.started, self.on_cancel = True, self.changes.announce
        self.input.connect(os.open(os.devnull, os.O_WRONLY))
        while not await self.changes.until(lambda: self.input.ended or self.cancelled, 3600):
            pass
        if self.cancelled:
            raise NotFound("no value came")

    def done(self) -> Exit:
        """The end of an operation that has no exit code of its own."""
        return Exit(status="exited", code=0, duration=time.monotonic() - self.received)

    def finish(self, end: Exit | Error) -> None:
        if self.end is None:
            self.end = end
            self.touched = time.monotonic()
            self.input.close()
            self.given, self.taken = Copy(), None

    def cancel(self) -> None:
        self.cancelled = True
        self.on_cancel()

    def running(self) -> Running:
        action = self.action
        if self.command and len(self.command.model_dump_json()) > MAX_LISTED:  # many must fit in one message
            line = self.command.command
            action = Command(command=(line if isinstance(line, str) else " ".join(line))[:500], pty=self.command.pty)
        out, err = self.outputs
        read = (out.total if out.unread is None else out.unread, err.total if err.unread is None else err.unread)
        return Running(op=self.id, action=action, pid=self.pid, printed=(out.total, err.total), read=read)

    async def wait_started(self) -> None:
        await self.changes.until(lambda: self.started or self.end is not None, LONG_POLL)
        if isinstance(self.end, Error):
            raise self.end

    async def read(self, request: Read) -> tuple[Progress, bytes]:
        stdout, stderr = self.outputs
        if request.follow or not self.command:
            self._follow(request.offsets)
            await self.changes.until(
                lambda: (
                    self.end is not None
                    or stdout.total - request.offsets[0] > (0 if request.follow else wire.CHUNK)
                    or stderr.total > request.offsets[1]
                ),
                LONG_POLL,
            )
        else:
            self._follow(None)
            if not await self.changes.until(lambda: self.end is not None, LONG_POLL):
                return Progress(starts=request.offsets), b""
        if isinstance(self.end, Error):
            raise self.end
        err_start, err = stderr.read(request.offsets[1], wire.CHUNK // 2)
        out_start, out = stdout.read(request.offsets[0], wire.CHUNK - len(err))
        complete = out_start + len(out) == stdout.total and err_start + len(err) == stderr.total
        progress = Progress(starts=(out_start, err_start), stdout_size=len(out), exit=self.end if complete else None)
        return progress, b"".join((out, err))

    async def write(self, request: Write, data: bytes) -> Written:
        if not await self.changes.until(lambda: len(self.input.pending) < WINDOW, LONG_POLL):
            return Written(state="taken" if self._is_repeat(request.id) else "full")
        if not self._is_repeat(request.id):
            if self.input.ended:
                return Written(state="closed")
            self._note(request.id)
            self._feed(data, request.close)
        return Written(state="taken")

    def _is_repeat(self, request_id: str) -> bool:
        writer, _, sequence = request_id.partition("-")
        return int(sequence) <= self.last.get(writer, -1)

    def _note(self, request_id: str) -> None:
        writer, _, sequence = request_id.partition("-")
        self.last[writer] = int(sequence)

    def _feed(self, data: bytes, close: bool) -> None:
        if not isinstance(self.action, Connect):
            self.given.append(data)
        if close and self.command and self.command.pty:  # the first ends a partial line, the second the input
            data += _END_OF_TRANSMISSION * (1 if data.endswith(b"\n") else 2)
        self.input.write(data, close)

    def control(self, request: Control) -> None:
        if not self._is_repeat(request.id) and self.end is None:
            self._note(request.id)
            self.on_control(request)
