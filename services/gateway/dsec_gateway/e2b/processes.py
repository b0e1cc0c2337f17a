"""`envd`'s commands and terminals. The node holds them, so they outlive a connection and a gateway."""

import asyncio
import base64
import contextlib
import signal
from collections.abc import AsyncGenerator
from typing import Literal

from dsec import AsyncProcess, InvalidRequest, NotFound
from dsec_common.service import background
from dsec_gateway.bodies import Base64
from dsec_gateway.e2b.boxes import from_home
from dsec_gateway.e2b.messages import Body
from dsec_gateway.e2b.rpc import Call, Json, Method, Streaming
from dsec_gateway.errors import Refusal
from dsec_schemas.sandboxes import LONGEST

OTHER_READERS = 5.0
"""Seconds for which an ended command's output stays on the node, for other connections that follow it."""

_GAP = b"\ndsec: output was left out, because it was not read in time\n"
"""E2B's messages have no field for this."""
_KEEPALIVE: Json = {"event": {"keepalive": {}}}
_FAILURES = {
    "oom": "out of memory",
    "signaled": "ended by a signal",
    "crashed": "the sandbox is broken",
}


class Size(Body):
    rows: int = 24
    cols: int = 80


class Terminal(Body):
    size: Size = Size()


class Program(Body):
    cmd: str
    args: list[str] = []
    envs: dict[str, str] = {}
    cwd: str | None = None


class Start(Body):
    process: Program
    pty: Terminal | None = None
    stdin: bool = True


class Selector(Body):
    pid: int


class Select(Body):
    process: Selector


class Update(Select):
    pty: Terminal | None = None


class Signal(Select):
    signal: Literal["SIGNAL_SIGTERM", "SIGNAL_SIGKILL", 9, 15]


class Bytes(Body):
    stdin: Base64 = b""
    pty: Base64 = b""


class Input(Body):
    input: Bytes = Bytes()


class SendInput(Select, Input):
    pass


class InputEvent(Body):
    start: Select | None = None
    data: Input | None = None


async def _find(call: Call, selection: Select) -> AsyncProcess:
    for process in await call.box.sandbox.processes():
        if process.pid == selection.process.pid:
            return process
    raise NotFound(f"process with pid {selection.process.pid} not found")


async def _follow(process: AsyncProcess) -> AsyncGenerator[Json, None]:
    yield {"event": {"start": {"pid": process.pid or 0}}}
    terminal, whole = process.command and process.command.pty, True

    def output(stream: str, data: bytes) -> Json:
        return {"event": {"data": {"pty" if terminal else stream: base64.b64encode(data).decode()}}}

    async with contextlib.aclosing(process.stream(resume=False)) as chunks:
        async for stream, data in chunks:
            if whole and process.truncated:
                whole = False
                yield output("stderr", _GAP)
            yield output(stream, data)
    asyncio.get_running_loop().call_later(OTHER_READERS, lambda: background(process.release()))
    if process.status == "timeout":
        raise Refusal(504, "the command ran past its timeout, and was killed")
    exited, code = process.status == "exited", process.exit_code
    status = _FAILURES.get(str(process.status), f"exit status {code}")
    end = {"exitCode": -1 if process.status in ("oom", "signaled") else code, "exited": exited, "status": status}
    yield {"event": {"end": end | ({"error": status} if code else {})}}


async def start(call: Call) -> AsyncGenerator[Json, None]:
    body = await call.message(Start)
    program = body.process
    process = await call.box.sandbox.spawn(
        [program.cmd, *program.args],
        env=program.envs,
        cwd=from_home(program.cwd) if program.cwd else call.box.directory,
        user=call.user,
        timeout=min(call.timeout or LONGEST, LONGEST),
        stdin=None if body.stdin or body.pty else b"",
        pty=(body.pty.size.rows, body.pty.size.cols) if body.pty else False,
    )
    async with contextlib.aclosing(_follow(process)) as events:
        async for event in events:
            yield event


async def connect(call: Call) -> AsyncGenerator[Json, None]:
    async with contextlib.aclosing(_follow(await _find(call, await call.message(Select)))) as events:
        async for event in events:
            yield event


async def list_all(call: Call) -> Json:
    listed = []
    for process in await call.box.sandbox.processes():
        if command := process.command:
            cmd, *args = ["/bin/bash", "-c", command.command] if isinstance(command.command, str) else command.command
            config = {"cmd": cmd, "args": args, "envs": command.env or {}}
            where = {"cwd": command.cwd} if command.cwd not in (None, "~") else {}
            listed.append({"pid": process.pid, "config": config | where})
    return {"processes": listed}


async def update(call: Call) -> Json:
    process = await _find(call, body := await call.message(Update))
    if body.pty:
        await process.resize(body.pty.size.rows, body.pty.size.cols)
    return {}


async def _write(process: AsyncProcess, given: Input) -> None:
    try:
        await process.write(given.input.stdin + given.input.pty)
    except NotFound:
        raise InvalidRequest(f"the input of process {process.pid} is closed; start it with stdin enabled") from None


async def send_input(call: Call) -> Json:
    body = await call.message(SendInput)
    await _write(await _find(call, body), body)
    return {}


async def stream_input(call: Call) -> AsyncGenerator[Json, None]:
    process = None
    while event := await call.next_message(InputEvent):
        if event.start:
            process = await _find(call, event.start)
        elif event.data:
            if not process:
                raise InvalidRequest("a stream of input starts by naming its process")
            await _write(process, event.data)
    yield {}


async def send_signal(call: Call) -> Json:
    process = await _find(call, body := await call.message(Signal))
    await process.signal(signal.SIGKILL if body.signal in ("SIGNAL_SIGKILL", 9) else signal.SIGTERM)
    return {}


async def close_stdin(call: Call) -> Json:
    await (await _find(call, await call.message(Select))).close_stdin()
    return {}


methods: dict[str, Method] = {
    "Start": Streaming(start, _KEEPALIVE),
    "Connect": Streaming(connect, _KEEPALIVE),
    "List": list_all,
    "Update": update,
    "SendInput": send_input,
    "StreamInput": Streaming(stream_input),
    "SendSignal": send_signal,
    "CloseStdin": close_stdin,
}
