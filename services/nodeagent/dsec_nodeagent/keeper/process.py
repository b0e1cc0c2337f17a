"""Running an operation as a process of its own: a command, a file call or a connection."""

import asyncio
import contextlib
import fcntl
import os
import signal
import termios
import time
from collections.abc import AsyncIterator
from typing import Any

from dsec_nodeagent.container.child import Child
from dsec_nodeagent.keeper import pipes
from dsec_nodeagent.keeper.machine import Machine
from dsec_nodeagent.keeper.operation import Operation
from dsec_schemas import errors
from dsec_schemas.operations import Command, Control, Exit

ABANDONED = 600.0
"""A file call or a connection ends when its client has been silent this long. A listener waits for its server."""

MAX_ARGUMENT = 30_000
"""Characters. The kernel takes 128 KiB in one argument, so a longer script goes in a file."""

_SCRIPT_FD = 70
_TIOCGPTPEER, _TIOCSPTLCK = 0x5441, 0x40045431


def shell_of(machine: Machine) -> str:
    if not machine.container.shell:
        raise errors.InvalidRequest("the image has neither bash nor sh; pass the command as a list of arguments")
    return machine.container.shell


@contextlib.asynccontextmanager
async def _running(
    machine: Machine, op: Operation, request: dict[str, Any], script: str | None = None
) -> AsyncIterator[Child]:
    """Start the process on the operation's streams; afterwards, collect what it left in them."""
    try:
        with contextlib.ExitStack() as theirs:
            fds = _terminal(machine, op) if op.command and op.command.pty else _pipes(op)
            if script is not None:
                fds.append(os.memfd_create("script"))
                request["numbers"] = (0, 1, 2, _SCRIPT_FD)
            for fd in set(fds):
                theirs.callback(os.close, fd)
            if script is not None:
                os.write(fds[-1], script.encode())
            child = await machine.container.start(request, fds)
        if op.spawned and op.command:
            op.pid = child.inner_pid()
        op.started, op.on_cancel = True, child.kill
        op.changes.announce()
        if op.cancelled:
            child.kill()
        yield child
    finally:
        op.on_cancel = lambda: None
        for source in op.sources.values():
            machine.linger(source)
        op.sources = {}


def _pipes(op: Operation) -> list[int]:
    if op.input.ended and not op.input.pending:
        fds = [os.open(os.devnull, os.O_RDONLY)]
    else:
        reader, writer = pipes.pipe()
        op.input.connect(writer)
        fds = [reader]
    for stream in (0, 1) if op.command and not op.command.merge_stderr else (0,):
        reader, writer = pipes.pipe()
        op.attach(stream, pipes.Source(reader))
        fds.append(writer)
    return [fds[0], fds[1], fds[-1]]


def _terminal(machine: Machine, op: Operation) -> list[int]:
    assert op.command and op.command.pty
    try:
        master = machine.container.open_terminal()
    except OSError as error:
        raise errors.QuotaExceeded(f"the sandbox cannot open another terminal: {error.strerror}") from None
    op.attach(0, pipes.Source(master))
    termios.tcsetwinsize(master, op.command.pty)
    fcntl.ioctl(master, _TIOCSPTLCK, bytes(4))  # unlock the other side
    side = fcntl.ioctl(master, _TIOCGPTPEER, os.O_RDWR | os.O_NOCTTY | os.O_CLOEXEC)
    os.fchown(side, machine.container.blank.first_id, -1)
    op.input.connect(os.dup(master))
    return [side] * 3


async def run_command(machine: Machine, op: Operation, command: Command) -> Exit:
    line, login, script = command.command, machine.login(command), None
    if isinstance(line, str):
        if len(line) > MAX_ARGUMENT:
            line, script = f". /proc/self/fd/{_SCRIPT_FD}", line
        argv = [shell_of(machine), *login, "-c", "--", line]
    else:
        argv = [shell_of(machine), "-l", "-c", 'exec "$@"', "sh", *line] if login else line
    watch = machine.watch()
    timer: asyncio.TimerHandle
    loop, clock, deadline = asyncio.get_running_loop(), machine.container.clock, watch.clock + command.timeout
    async with _running(machine, op, machine.request(command, argv), script) as child:

        def expire() -> None:
            nonlocal timer
            if clock.now() < deadline:
                timer = loop.call_later(clock.until(deadline), expire)
            elif not child.ended.done():
                watch.timed_out = True
                child.kill()

        def control(request: Control) -> None:
            if request.size and command.pty and (terminal := op.sources.get(0)) and not terminal.closed:
                termios.tcsetwinsize(terminal.fd, request.size)
            if request.signal == signal.SIGKILL:
                child.kill()
            elif request.signal:  # to its process group, as a terminal would
                child.signal(request.signal)
                child.signal_others(request.signal, same_group=True)

        op.on_control = control
        timer = loop.call_later(command.timeout, expire)
        ending = await child.ended
        timer.cancel()
    return machine.exit(op, watch, ending, through_shell=argv is not line)


async def run_call(machine: Machine, op: Operation, request: dict[str, Any]) -> Exit:
    """A failed file call or connection is an error of the class that its errno suggests."""
    watch = machine.watch()
    request = request | {"cwd": machine.cwd, "user": request.get("user") or machine.user}
    async with _running(machine, op, request) as child:
        while not (await asyncio.wait([child.ended], timeout=ABANDONED))[0]:
            if time.monotonic() - op.touched > ABANDONED and request["kind"] not in ("listen", "watch"):
                child.kill()
    ending = child.ended.result()
    if op.cancelled:
        raise errors.NotFound(f"{request['kind']}: the client gave it up")
    status = machine.status(watch, ending)
    if ending.report:
        raise errors.of_errno(ending.report.errno)(f"{request['kind']}: {ending.report.message}")
    if status == "oom":
        raise errors.QuotaExceeded(f"{request['kind']}: the sandbox is out of memory")
    if ending.code:
        raise errors.InfrastructureError(f"{request['kind']}: the call was cut off (code {ending.code})")
    return op.done()
