"""A handle on one sandbox."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self, TypedDict, Unpack

from dsec import changes, grading, recording
from dsec.blocking import Blocking, Forwarded, blocking, blocking_as, wait
from dsec.channel import Channel, Data, as_bytes
from dsec.connection import Connection, Unanswered
from dsec.files import AsyncFiles, Files
from dsec.forward import AsyncForward, Forward
from dsec.opening import opening
from dsec.operation import Operation
from dsec.process import AsyncProcess, AsyncShell, Process, Shell
from dsec.result import Result
from dsec.screen import AsyncScreen, Screen
from dsec.submission import collect, submit
from dsec.trajectory import Step, steps
from dsec_schemas import subjects, wire
from dsec_schemas.errors import Error, Moving, NotFound, SandboxLost, Superseded
from dsec_schemas.fields import new_id
from dsec_schemas.images import ImageInfo
from dsec_schemas.operations import Checkpoint, Command, Life, Pause, Processes, Read, Request, SetLifetime, SetNetwork
from dsec_schemas.sandboxes import Create, Info, Origin, Outcome, Stop
from dsec_schemas.usage import Usage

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
    def __init__(self, connection: Connection, sandbox_id: str, key: str | None = None, *, owner: bool = False) -> None:
        """The `owner` of a key is the handle that was created with it, whose calls a replay repeats."""
        self.id, self.key = sandbox_id, key
        self._use(Channel(connection, sandbox_id, 0 if owner and key else None))
        self._forwards: list[AsyncForward] = []
        self._secrets: Mapping[str, str] = {}

    def _use(self, channel: Channel) -> None:
        self._channel, self.files, self.screen = channel, AsyncFiles(channel), AsyncScreen(channel)

    def __repr__(self) -> str:
        return f"AsyncSandbox({self.id!r})"

    async def run(
        self,
        command: str | Sequence[str],
        *,
        timeout: float | None = 600,
        stdin: Data | None = None,
        **options: Unpack[RunOptions],
    ) -> Result:
        """Run a command to its end. A string runs in bash, or else sh; a list is the program and its arguments."""
        return await self._channel.run(wire.build(Command, command=command, timeout=timeout, **options), stdin)

    async def spawn(
        self,
        command: str | Sequence[str],
        *,
        timeout: float | None = 24 * 3600,
        stdin: Data | None = None,
        pty: bool | tuple[int, int] = False,
        **options: Unpack[RunOptions],
    ) -> AsyncProcess:
        """Start a command. Its input stays open unless `stdin` gives all of it. `pty` may be (rows, columns)."""
        terminal = DEFAULT_TERMINAL if pty is True else pty or None
        action = wire.build(Command, command=command, timeout=timeout, pty=terminal, **options)
        data = None if stdin is None else as_bytes(stdin)
        op = await self._channel.operation(action, data or b"")
        with contextlib.ExitStack() as unless_started:
            unless_started.enter_context(op)
            await op.start(more_input=data is None or len(data) > 0, detach=True)
            unless_started.pop_all()
        if data:
            self._channel.connection.later(op.write(data, close=True))
        return AsyncProcess(op, action)

    async def process(self, process_id: str) -> AsyncProcess:
        """Attach to a spawned command, running or ended."""
        wire.build(Read, op=process_id)
        op = Operation(self._channel, process_id)
        await op.control()
        return AsyncProcess(op)

    async def processes(self) -> list[AsyncProcess]:
        """The spawned commands that still run. Each one's `stream` goes on from where its last reader was."""
        found = []
        for item in (await self._channel.ask("processes", Request(), Processes))[0].items:
            if isinstance(item.action, Command):
                op = Operation(self._channel, item.op)
                op.pid, op.offsets = item.pid, item.read
                found.append(AsyncProcess(op, item.action))
        return found

    @opening
    async def shell(self, **options: Unpack[ShellOptions]) -> AsyncShell:
        return AsyncShell(
            self._channel, f"s{next(self._channel.shells)}" if self._channel.replayable else new_id(), **options
        )

    @opening
    async def forward(self, port: int, *, local_port: int = 0) -> AsyncForward:
        """Listen on this machine's loopback, and carry connections to `port` inside."""
        forward = AsyncForward(self._channel, port)
        await forward.listen(local_port)
        self._forwards.append(forward)
        return forward

    async def info(self) -> Info:
        info, connection = await self._channel.info(), self._channel.connection
        if info.state in ("running", "paused"):
            with contextlib.suppress(Error):  # it has just ended, or its node is silent
                reply = await (await connection.link()).request(
                    subjects.sandbox(connection.project, self.id, "usage"), b"", 2
                )
                info.usage = wire.decode_reply(Usage, reply)[0]
        return info

    async def diff(self, *, exclude: Sequence[str] = ()) -> list[changes.Change]:
        """What has changed since `baseline`, or else the first fork, or else the start."""
        return await changes.diff(self._channel, exclude)

    async def snapshot(self, name: str, *, exclude: Sequence[str] = ()) -> ImageInfo:
        """Tag a new image: this sandbox's, with its changes as one more layer. `exclude` holds glob patterns."""
        return await changes.snapshot(self._channel, name, exclude)

    async def baseline(self) -> None:
        """Set-up ends here: `diff` starts from this state."""
        await self._channel.run(Checkpoint(kind="baseline"))

    async def fork(self, count: int = 1, *, drop_processes: bool = False) -> list["AsyncSandbox"]:
        """New sandboxes that start from this one's present state, and outlive it."""
        wire.build(Create, image="fork", count=count)
        channel = self._channel
        with await channel.operation(Checkpoint(kind="fork", drop_processes=drop_processes, count=count)) as op:
            origin = Origin(sandbox=self.id, checkpoint=(await op.run(as_bytes(b""))).stdout)
            fields: dict[str, Any] = {"origin": origin}
            if self.key and channel.replayable:
                fields |= {"key": f"{self.key}/fork{next(channel.forks)}", "replay": True}
            return await self._children(count, fields)

    async def _children(self, count: int, fields: dict[str, Any]) -> list["AsyncSandbox"]:
        connection = self._channel.connection
        opener = functools.partial(open_sandbox, connection, self._secrets)
        return await collect(submit(connection, count, fields | {"image": "fork"}, opener, numbered=True))

    async def grade(
        self,
        command: str | Sequence[str],
        *,
        keep: Sequence[str] = (),
        layers: Sequence[str] = (),
        junit: str | None = None,
        require: Sequence[str] = (),
        allow: Sequence[str] = (),
        fetch: Sequence[str] = (),
        network: Sequence[str] = (),
        mode: grading.Mode = "sealed",
        timeout: float | None = 600,
        **options: Unpack[ShellOptions],
    ) -> grading.Grade:
        """Run `command` in a fresh sandbox: the baseline, this one's changes under `keep`, and `layers` on top."""
        action = wire.build(Command, command=command, timeout=timeout, max_output=grading.MAX_OUTPUT, **options)
        lists = {"keep": keep, "layers": layers, "require": require, "allow": allow, "fetch": fetch, "network": network}
        task = wire.build(grading.Task, command=action, junit=junit, mode=mode, **lists)

        async def graded() -> dict[str, Any]:
            return (await grading.grade(self, task)).to_plain()

        content = task.model_dump_json(exclude={"command": {"timeout"}}).encode()
        return grading.Grade.from_plain(await recording.record(self._channel, "grade", graded, content, attend=True))

    async def violations(self) -> list[grading.Violation]:
        """Refused connections, changes that grading flagged, limits that it hit, and crashes that it caused."""
        return await grading.violations(self._channel.connection, self.id)

    async def set_network(self, network: Sequence[str]) -> None:
        """Replace the network rules, at once. Unless that only allows more, it cuts every open connection."""
        await self._channel.run(wire.build(SetNetwork, network=network))

    async def lifetime(self, seconds: float | None = None, *, then: Literal["stop", "pause"] | None = None) -> Life:
        """Let it run for `seconds` from now, busy or idle, in place of the idle timeout. Without `seconds`, only ask.

        `then` says what happens at the end, at first "stop". A resumed sandbox gets the same time again.
        """
        return (await self._channel.ask("lifetime", wire.build(SetLifetime, seconds=seconds, then=then), Life))[0]

    async def pause(self) -> int:
        """Freeze it and push its memory out; any later operation resumes it. Returns the bytes freed."""
        return 0 if self._over else (await self._channel.ask("pause", Request(), Pause))[0].freed

    async def resume(self) -> None:
        if not self._over:
            await self._channel.ask("resume", Request(), wire.Empty)

    @property
    def _over(self) -> bool:
        return bool(self._channel.replay and self._channel.replay.ended)

    async def trajectory(self) -> list[Step]:
        """Every operation that has ended, with its result, in the order in which they began."""
        return [step async for step in steps(self._channel.connection, self.id)]

    async def record(self, name: str, function: Callable[[], Any]) -> Any:
        """Call `function`, await its result if need be, and log that. A replay returns it without the call.

        The value must be plain JSON data, and comes back as JSON gives it, the first time too.
        """
        return await recording.record(self._channel, name, function)

    async def stop(self) -> None:
        """End the sandbox, whatever its state. Returns once its processes are gone."""
        await self._close_forwards()
        channel, connection = self._channel, self._channel.connection
        subject = subjects.sandbox(connection.project, self.id, "stop")
        with contextlib.suppress(NotFound, SandboxLost):
            if channel.claim is not None:  # only the keeper knows whether a newer handle has taken over
                await channel.ask("stop", Request(), wire.Empty)
                return
            try:
                wire.decode_reply(wire.Empty, await (await connection.link()).request(subject, b"", 5))
            except (Unanswered, Moving):  # no keeper has it, now or yet
                await connection.lifecycle("stop", Stop(id=self.id), wire.Empty)

    async def _close_forwards(self) -> None:
        while self._forwards:
            await self._forwards.pop().close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """A sandbox with a key is a rollout worth keeping, so an exception only pauses it."""
        with contextlib.suppress(Error if kind else Superseded):  # the caller's own exception matters more
            await self._close_forwards()
            await (self.pause() if kind and self.key else self.stop())


async def open_sandbox(
    connection: Connection, secrets: Mapping[str, str], outcome: Outcome, request: Create
) -> AsyncSandbox:
    """The handle that answers a create request. A client that is not the first to ask for a key takes it over."""
    sandbox = AsyncSandbox(connection, outcome.id, request.key, owner=True)
    sandbox._secrets = secrets
    if not request.key:
        return sandbox
    if not request.replay and (ours := connection.claims.get(outcome.id)):
        sandbox._use(ours)
        return sandbox
    connection.claims[outcome.id] = sandbox._channel
    if request.replay or outcome.joined:
        await sandbox._channel.take_over(secrets)
    return sandbox


class Sandbox(Blocking[AsyncSandbox]):
    id = Forwarded[str]()
    key = Forwarded[str | None]()
    files = Forwarded[Files]()
    screen = Forwarded[Screen]()
    run = blocking(AsyncSandbox.run)
    spawn = blocking_as(Process, AsyncSandbox.spawn)
    process = blocking_as(Process, AsyncSandbox.process)
    processes = blocking_as(list[Process], AsyncSandbox.processes)
    shell = blocking_as(Shell, AsyncSandbox.shell)
    forward = blocking_as(Forward, AsyncSandbox.forward)
    info = blocking(AsyncSandbox.info)
    diff = blocking(AsyncSandbox.diff)
    snapshot = blocking(AsyncSandbox.snapshot)
    baseline = blocking(AsyncSandbox.baseline)
    fork = blocking_as(list["Sandbox"], AsyncSandbox.fork)
    grade = blocking(AsyncSandbox.grade)
    violations = blocking(AsyncSandbox.violations)
    set_network = blocking(AsyncSandbox.set_network)
    lifetime = blocking(AsyncSandbox.lifetime)
    pause = blocking(AsyncSandbox.pause)
    resume = blocking(AsyncSandbox.resume)
    trajectory = blocking(AsyncSandbox.trajectory)
    stop = blocking(AsyncSandbox.stop)

    def record(self, name: str, function: Callable[[], Any]) -> Any:
        """Call `function` and log its value, which must be plain JSON data. A replay returns it without the call."""
        return recording.record_blocking(self.aio._channel, name, function)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        wait(self.aio.__aexit__(kind))
