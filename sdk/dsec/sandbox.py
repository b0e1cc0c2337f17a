"""A handle on one sandbox."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Self, TypedDict, Unpack

from dsec.blocking import Blocking, Forwarded, blocking, blocking_as, wait
from dsec.channel import Channel, Data, Operation, as_bytes
from dsec.connection import Connection, Unanswered
from dsec.files import AsyncFiles, Files
from dsec.forward import AsyncForward, Forward
from dsec.opening import opening
from dsec.process import AsyncProcess, AsyncShell, Process, Shell
from dsec.result import Result
from dsec.screen import AsyncScreen, Screen
from dsec_schemas import subjects, wire
from dsec_schemas.errors import Error, NotFound
from dsec_schemas.operations import Command, Read
from dsec_schemas.sandboxes import Info, Stop

DEFAULT_TERMINAL = (24, 80)


class ShellOptions(TypedDict, total=False):
    cwd: str | None
    env: Mapping[str, str] | None
    user: str | None
    """A name or a number, with an optional `:group`."""
    login: bool | None


class RunOptions(ShellOptions, total=False):
    max_output: int | str
    merge_stderr: bool


class AsyncSandbox:
    def __init__(self, connection: Connection, sandbox_id: str, key: str | None = None) -> None:
        self.id, self.key = sandbox_id, key
        self._channel = Channel(connection, sandbox_id)
        self._forwards: list[AsyncForward] = []
        self.files = AsyncFiles(self._channel)
        self.screen = AsyncScreen(self._channel)

    def __repr__(self) -> str:
        return f"AsyncSandbox({self.id!r})"

    async def run(
        self,
        command: str | Sequence[str],
        *,
        timeout: float = 600,
        stdin: Data | None = None,
        **options: Unpack[RunOptions],
    ) -> Result:
        """Run a command to its end. A string runs in bash, or else sh; a list is the program and its arguments."""
        return await self._channel.run(wire.build(Command, command=command, timeout=timeout, **options), stdin)

    async def spawn(
        self,
        command: str | Sequence[str],
        *,
        timeout: float = 24 * 3600,
        stdin: Data | None = None,
        pty: bool | tuple[int, int] = False,
        **options: Unpack[RunOptions],
    ) -> AsyncProcess:
        """Start a command. Its input stays open unless `stdin` gives all of it. `pty` may be (rows, columns)."""
        terminal = DEFAULT_TERMINAL if pty is True else pty or None
        action = wire.build(Command, command=command, timeout=timeout, pty=terminal, **options)
        data, op = None if stdin is None else as_bytes(stdin), await self._channel.operation()
        with contextlib.ExitStack() as unless_started:
            unless_started.callback(op.release)
            await op.start(action, more_input=data is None or len(data) > 0, detach=True)
            unless_started.pop_all()
        if data:
            self._channel.connection.later(op.write(data, close=True))
        return AsyncProcess(op)

    async def process(self, process_id: str) -> AsyncProcess:
        """Attach to a spawned command, running or ended."""
        wire.build(Read, op=process_id)
        op = Operation(self._channel, process_id)
        await op.control()
        return AsyncProcess(op)

    @opening
    async def shell(self, **options: Unpack[ShellOptions]) -> AsyncShell:
        return AsyncShell(self._channel, **options)

    @opening
    async def forward(self, port: int, *, local_port: int = 0) -> AsyncForward:
        """Listen on this machine's loopback, and carry connections to `port` inside."""
        forward = AsyncForward(self._channel, port)
        await forward.listen(local_port)
        self._forwards.append(forward)
        return forward

    async def info(self) -> Info:
        return await self._channel.info()

    async def stop(self) -> None:
        """End the sandbox, whatever its state. Returns once its processes are gone."""
        while self._forwards:
            await self._forwards.pop().close()
        connection = self._channel.connection
        link = await connection.link()
        with contextlib.suppress(NotFound):
            try:
                wire.decode_reply(
                    wire.Empty,
                    await link.request(subjects.sandbox(connection.project, self.id, "stop"), b"", 5),
                )
            except Unanswered:  # no keeper has it, now or yet
                await connection.lifecycle("stop", Stop(id=self.id), wire.Empty)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """A sandbox with a key is a rollout worth keeping, so an exception leaves it as it is."""
        if kind is None:
            await self.stop()
        elif self.key is None:
            with contextlib.suppress(Error):  # the caller's own exception matters more
                await self.stop()


class Sandbox(Blocking[AsyncSandbox]):
    id = Forwarded[str]()
    key = Forwarded[str | None]()
    files = Forwarded[Files]()
    screen = Forwarded[Screen]()
    run = blocking(AsyncSandbox.run)
    spawn = blocking_as(Process, AsyncSandbox.spawn)
    process = blocking_as(Process, AsyncSandbox.process)
    shell = blocking_as(Shell, AsyncSandbox.shell)
    forward = blocking_as(Forward, AsyncSandbox.forward)
    info = blocking(AsyncSandbox.info)
    stop = blocking(AsyncSandbox.stop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        wait(self.aio.__aexit__(kind))
