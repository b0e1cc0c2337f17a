"""A command that runs while the caller goes on, and a shell that keeps its state."""

import asyncio
import contextlib
import signal as signals
from collections.abc import AsyncGenerator
from typing import Any, Literal, NamedTuple, Self

from dsec.blocking import Blocking, Forwarded, blocking, iterating, wait
from dsec.channel import Channel, Data, as_bytes
from dsec.operation import Operation
from dsec.result import Result
from dsec_schemas import wire
from dsec_schemas.errors import NotFound
from dsec_schemas.operations import MAX_OUTPUT, CloseShell, Command, Status


class Chunk(NamedTuple):
    stream: Literal["stdout", "stderr"]
    data: bytes


class AsyncProcess:
    def __init__(self, op: Operation, command: Command | None = None) -> None:
        self._op = op
        self.command = command
        """What it was started with. None after `Sandbox.process`."""

    def __repr__(self) -> str:
        return f"AsyncProcess({self.id!r})"

    @property
    def id(self) -> str:
        """Give it to `Sandbox.process`, from any client, to attach again."""
        return self._op.id

    @property
    def pid(self) -> int | None:
        """Inside the sandbox. None after `Sandbox.process`."""
        return self._op.pid

    @property
    def status(self) -> Status | None:
        """Known once `stream` has seen the end."""
        return self._op.exit.status if self._op.exit else None

    @property
    def exit_code(self) -> int | None:
        """Known once `stream` has seen the end."""
        return self._op.exit.code if self._op.exit else None

    @property
    def truncated(self) -> bool:
        """Whether `stream` has had to skip output that was no longer held."""
        return self._op.truncated

    async def stream(self, *, resume: bool = True) -> AsyncGenerator[Chunk, None]:
        """Output as it comes, from where this handle last stopped, to the end. A slow reader slows the command.

        Without `resume`, a sandbox that is paused meanwhile stays paused.
        """
        self._op.wait_anew()
        while not self._op.exit:
            stdout, stderr = await self._op.read(follow=True)
            if stdout:
                yield Chunk("stdout", stdout)
            if stderr:
                yield Chunk("stderr", stderr)
            if resume and (stdout or stderr):  # the caller has had its turn
                self._op.wait_anew()

    async def wait(self, timeout: float | None = None) -> Result:
        """The result, with the output from its beginning. Raises `TimeoutError` if the command is still running."""
        async with asyncio.timeout(timeout):
            return await self._op.from_the_start().collect()

    async def write(self, data: Data) -> None:
        """Send input. Waits while the command is behind in reading it."""
        if not await self._op.write(as_bytes(data)):
            raise NotFound(f"the input of process {self.id} is closed")

    async def close_stdin(self) -> None:
        await self._op.write(as_bytes(b""), close=True)

    async def signal(self, number: int = signals.SIGTERM) -> None:
        """Signal the command's process group."""
        await self._op.control(signal=number)

    async def kill(self) -> None:
        """End the command and everything that it started."""
        await self.signal(signals.SIGKILL)

    async def release(self) -> None:
        """Let the node drop its output, and end it if it still runs."""
        self._op.release()

    async def resize(self, rows: int, columns: int) -> None:
        await self._op.control(size=(rows, columns))


class Process(Blocking[AsyncProcess]):
    id = Forwarded[str]()
    pid = Forwarded[int | None]()
    command = Forwarded[Command | None]()
    status = Forwarded[Status | None]()
    exit_code = Forwarded[int | None]()
    truncated = Forwarded[bool]()
    stream = iterating(Chunk, AsyncProcess.stream)
    wait = blocking(AsyncProcess.wait)
    write = blocking(AsyncProcess.write)
    close_stdin = blocking(AsyncProcess.close_stdin)
    signal = blocking(AsyncProcess.signal)
    kill = blocking(AsyncProcess.kill)
    release = blocking(AsyncProcess.release)
    resize = blocking(AsyncProcess.resize)


class AsyncShell:
    """Its directory, variables, functions and options last from one command to the next."""

    def __init__(self, channel: Channel, name: str, **settings: Any) -> None:
        self._channel, self._settings = channel, settings
        self.id = name
        wire.build(Command, command="", **settings)

    def __repr__(self) -> str:
        return f"AsyncShell({self.id!r})"

    async def run(
        self,
        command: str,
        *,
        timeout: float | None = 600,
        max_output: int | str = MAX_OUTPUT,
        merge_stderr: bool = False,
    ) -> Result:
        options = {"timeout": timeout, "max_output": max_output, "merge_stderr": merge_stderr}
        return await self._channel.run(wire.build(Command, command=command, shell=self.id, **options, **self._settings))

    async def close(self) -> None:
        """End the shell. Its background jobs live on."""
        with contextlib.suppress(NotFound):
            await self._channel.run(CloseShell(shell=self.id))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None or not self._channel.replayable:  # a replay will want the shell as it was
            await self.close()


class Shell(Blocking[AsyncShell]):
    run = blocking(AsyncShell.run)
    close = blocking(AsyncShell.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        wait(self.aio.__aexit__(kind))
