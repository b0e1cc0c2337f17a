"""A container that holds one call: putting its files in, running a program, and taking files out."""

import asyncio
import contextlib
import errno
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from dsec_nodeagent.container.child import Ending
from dsec_nodeagent.fncall.roots import DIRECTORY
from dsec_nodeagent.keeper import pipes
from dsec_nodeagent.keeper.machine import CANNOT_RUN, KILLED, TIMED_OUT, Machine, Watch
from dsec_nodeagent.keeper.output import Output
from dsec_schemas.calls import MAX_FETCHED, MAX_INPUT
from dsec_schemas.errors import InfrastructureError, InvalidRequest
from dsec_schemas.operations import Command, Exit

FILE_TIMEOUT = 60.0


@dataclass(slots=True)
class Run:
    """What one process did."""

    exit: Exit
    stdout: bytes
    stderr: bytes
    truncated: bool
    value: bytes = b""
    completed: bool = False
    files: dict[str, bytes] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        return self.exit.status == "exited" and not self.exit.code


def fill(fd: int, data: bytes) -> None:
    done = 0
    while done < len(data):
        done += os.pwrite(fd, memoryview(data)[done:], done)


class Streams:
    """A process's standard descriptors. As on a judge, stdin is a file, and the other two are pipes."""

    def __init__(self) -> None:
        self._sources: list[pipes.Source] = []
        self._keep, self._outputs = 0, [Output(0), Output(0)]
        self.stdin = os.memfd_create("stdin")

    @contextlib.contextmanager
    def theirs(self) -> Iterator[list[int]]:
        """The three, for as long as it takes to hand them over."""
        with contextlib.ExitStack() as stack:
            fds = [self.stdin]
            for _ in range(2):
                reader, writer = pipes.pipe()
                stack.callback(os.close, writer)
                self._sources.append(pipes.Source(reader))
                fds.append(writer)
            yield fds

    def listen(self, keep: int) -> None:
        """Before the process writes. Of each output it keeps the first and the last bytes."""
        self._keep, self._outputs = keep, [Output(keep), Output(keep)]
        for source, output in zip(self._sources, self._outputs, strict=True):
            source.sink = output.append

    @property
    def overflowed(self) -> bool:
        return any(output.total > self._keep for output in self._outputs)

    def collect(self) -> list[bytes]:
        for source in self._sources:
            source.drain()
        return [bytes(output) for output in self._outputs]

    def close(self) -> None:
        for source in self._sources:
            source.close()
        os.close(self.stdin)


class Cell:
    def __init__(self, machine: Machine) -> None:
        self.machine, self.container = machine, machine.container
        self.killed = False

    def kill(self) -> None:
        """Make whatever uses it return soon, with an error."""
        self.killed = True
        self.container.group.kill()

    async def destroy(self) -> None:
        await self.container.destroy()

    def command(self, argv: list[str], defaults: dict[str, str], cwd: str = DIRECTORY) -> dict[str, Any]:
        request = self.machine.request(Command(command=argv, cwd=cwd), argv)
        return request | {"env": defaults | request["env"], "user": None}

    async def run(self, argv: list[str], env: dict[str, str], stdin: bytes, timeout: float, keep: int) -> Run:
        """Whatever the program leaves running is killed."""
        run, ending = await self._process(self.command(argv, env), stdin, timeout, keep)
        if report := ending.report:
            if report.errno == errno.ENOENT and "/" not in argv[0]:
                raise InvalidRequest(f"the image has no {argv[0]} on its PATH; pass image= or layers= with it")
            run.exit.code, run.stderr = CANNOT_RUN, f"dsec: {report.message}\n".encode()
        run.completed = run.ok
        return run

    async def put(self, stream: bytes) -> Run:
        """Unpack a tree into the call's directory. Large files can use up the call's memory, which is its result."""
        kills = self.container.group.oom_kills()
        run, ending = await self._process(_file_call("upload", DIRECTORY), stream, FILE_TIMEOUT, 0)
        if ending.report and ending.report.errno not in (errno.ENOSPC, errno.ENOMEM):
            raise InvalidRequest(f"cannot put the call's files in {DIRECTORY}: {ending.report.message}")
        if ending.report or self.container.group.oom_kills() > kills:  # the kernel may have picked a lane's interpreter
            run.exit.status, run.exit.code = "oom", KILLED
        if not run.ok and run.exit.status != "oom":
            raise InfrastructureError(f"writing the call's files was cut off ({run.exit.status})")
        return run

    async def fetch(self, run: Run, paths: Sequence[str]) -> None:
        """The code decides what is at these paths, so a file that cannot be had is left out and is no error."""
        room = MAX_FETCHED
        for path in dict.fromkeys(paths):
            read = await self._take("read", path, room)
            run.truncated |= read.truncated or read.exit.status != "exited"
            if read.ok and not read.truncated:
                run.files[path] = read.stdout
                room -= len(read.stdout)
            elif read.exit.status == "timeout":
                return

    async def pack(self) -> bytes | None:
        """The tree of the call's directory, unless it is too large or unreadable."""
        read = await self._take("download", DIRECTORY, MAX_INPUT)
        return read.stdout if read.ok and not read.truncated else None

    async def _take(self, kind: str, path: str, limit: int) -> Run:
        run, ending = await self._process(_file_call(kind, path), b"", FILE_TIMEOUT, limit, whole=True)
        if run.exit.status == "signaled" and not run.truncated:
            raise InfrastructureError(f"reading {path} was cut off (code {ending.code})")
        return run

    async def _process(
        self, request: dict[str, Any], stdin: bytes, timeout: float, keep: int, *, whole: bool = False
    ) -> tuple[Run, Ending]:
        """With `whole`, the process is killed once its output is too long to keep."""
        with contextlib.closing(Streams()) as streams:
            fill(streams.stdin, stdin)
            watch = self.machine.watch()
            with streams.theirs() as fds:
                streams.listen(keep)
                child = await self.container.start(request, fds)
            watch.began = time.monotonic()
            while not (child.ended.done() or self.killed or watch.timed_out or (whole and streams.overflowed)):
                await asyncio.wait([child.ended], timeout=min(0.05, timeout) if whole else timeout)
                watch.timed_out = not child.ended.done() and (not whole or time.monotonic() - watch.began > timeout)
            child.kill()
            ending = await child.ended
            return self.judge(watch, ending, streams), ending

    def judge(self, watch: Watch, ending: Ending, streams: Streams) -> Run:
        duration = time.monotonic() - watch.began
        if self.killed:
            raise InfrastructureError("the call was cut off, because its sandbox was ended")
        status = self.machine.status(watch, ending)
        stdout, stderr = streams.collect()
        end = Exit(status=status, code=TIMED_OUT if status == "timeout" else ending.code, duration=duration)
        return Run(end, stdout, stderr, streams.overflowed)


def _file_call(kind: str, path: str) -> dict[str, Any]:
    return {"kind": kind, "path": path, "cwd": DIRECTORY, "user": None, "mode": None}
