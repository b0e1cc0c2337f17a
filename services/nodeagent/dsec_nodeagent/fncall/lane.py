"""A lane: a container with a warm interpreter, whose next child is forked and confined before its call arrives.

Between two calls, a lane whose files were touched gets a new root. One that was left anything else (a
process, a socket, a trace of network traffic) is not cleaned but destroyed, as it is after a timeout.
"""

import asyncio
import contextlib
import errno
import functools
import marshal
import os
import socket
from collections.abc import Callable
from pathlib import Path

import pyseccomp

from dsec_common.changes import Changes
from dsec_nodeagent.container import cgroups, seccomp
from dsec_nodeagent.container.child import Child, Ending
from dsec_nodeagent.container.launcher import Launcher
from dsec_nodeagent.fncall.cell import Cell, Run, Streams, fill
from dsec_nodeagent.fncall.roots import DIRECTORY
from dsec_nodeagent.fncall.traces import Traces
from dsec_nodeagent.keeper import pipes
from dsec_nodeagent.keeper.machine import Machine
from dsec_nodeagent.launcher.kernel import ID_RANGE
from dsec_schemas import call_values
from dsec_schemas.calls import MAX_VALUE, Program
from dsec_schemas.errors import InfrastructureError, InvalidRequest
from dsec_schemas.fields import GIB

INTERPRETER_ID = ID_RANGE - 2
IMPORT_MEMORY, IMPORT_TIMEOUT = 4 * GIB, 300.0
"""For the interpreter's start. Afterwards the lane has what the interpreter holds, and one call's memory."""
FORK_TIMEOUT = 60.0
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
"""A library's threads do not survive a fork."""
LASTING_IPC = "shmget semget msgget mq_open"
"""These make objects that outlive their process."""

_BOOT = "import sys; s = {'__name__': '__main__'}; exec(sys.argv.pop(1), s); exec(sys.argv.pop(1), s)"


@functools.cache
def _argv() -> list[str]:
    sources = [
        path.read_text("utf-8") for path in (Path(call_values.__file__), Path(__file__).parent / "interpreter.py")
    ]
    bpf = seccomp.export(pyseccomp.ALLOW, [(pyseccomp.ERRNO(errno.ENOSYS), LASTING_IPC)])
    return ["python3", "-c", _BOOT, *sources, str(INTERPRETER_ID), DIRECTORY, str(MAX_VALUE), bpf.hex()]


class Lane(Cell):
    """`open`, then for each call: `call`, `fetch`, and `prepare` if it is `reusable`. `destroy` at any point."""

    def __init__(self, machine: Machine, builder: Launcher) -> None:
        super().__init__(machine)
        self._builder = builder
        self._lasting, self._this_call = contextlib.ExitStack(), contextlib.ExitStack()
        self._changes = Changes()
        self._interpreter: Child | None = None
        self._ready = False
        self._ending: Ending | None = None
        self._root: list[object] | None = None

    async def open(self) -> None:
        spec, loop = self.machine.spec, asyncio.get_running_loop()
        self._control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._lasting.enter_context(self._control)
        loop.add_reader(self._control.fileno(), self._receive)
        self._lasting.callback(loop.remove_reader, self._control.fileno())
        request = self.command([*_argv(), *spec.preload], ONE_THREAD, "/") | {"numbers": (0, 1, 2, 3)}
        with contextlib.closing(Streams()) as streams:
            with theirs, streams.theirs() as fds:
                watch = self.machine.watch()
                streams.listen(4000)
                child = self._interpreter = await self.container.start(request, [*fds, theirs.fileno()])
            child.ended.add_done_callback(lambda _: self._changes.announce())
            watch.timed_out = not await self._wait(lambda: self._ready, IMPORT_TIMEOUT)
            if not self._ready:
                child.kill()
                ending = await child.ended
                run = self.judge(watch, ending, streams)
                cause = ending.report.message if ending.report else run.stderr.decode(errors="replace").strip()
                kind = InfrastructureError if run.exit.status == "signaled" else InvalidRequest
                raise kind(f"cannot warm up the Python of {spec.image}: {cause[-600:] or run.exit.status}")
        self._check_forkable(child)
        held = int(cgroups.read(f"/proc/{child.pid}/status").partition("RssAnon:")[2].split()[0]) * 1024
        self.container.group.limit_memory(min(held, IMPORT_MEMORY) + spec.memory)
        self._traces = self._lasting.enter_context(contextlib.closing(Traces(self.container, child.pid)))
        self._network = self._traces.network()
        await self.prepare()

    @staticmethod
    def _check_forkable(interpreter: Child) -> None:
        """Every child would share these with every other. `sh` also marks a mapping that can be made writable."""
        maps = Path(f"/proc/{interpreter.pid}/smaps").read_bytes().splitlines()
        if interpreter.others() or any(line.startswith(b"VmFlags:") and b"sh" in line.split() for line in maps):
            raise InvalidRequest("a preloaded module starts a process or maps shared memory; import it in the call")

    def _receive(self) -> None:
        try:
            message = self._control.recv(32)
        except ConnectionError:
            message = b""
        if not message:
            asyncio.get_running_loop().remove_reader(self._control.fileno())
        elif message == b"ready":
            self._ready = True
        elif message.startswith(b"exit ") and message[5:].isdigit():
            number, code = int(message[5:]) & 0x7F, int(message[5:]) >> 8 & 0xFF
            self._ending = Ending(128 + number if number else code, bool(number), None)
        self._changes.announce()

    @property
    def ended(self) -> bool:
        """Whether the child, or the interpreter itself, has."""
        return self.killed or self._ending is not None or not self._interpreter or self._interpreter.ended.done()

    async def _wait(self, condition: Callable[[], bool], timeout: float) -> bool:
        return await self._changes.until(lambda: condition() or self.ended, timeout)

    async def prepare(self) -> None:
        """Have a child wait in an untouched root."""
        self._this_call.close()
        if self._root is None or self._root != self._traces.files():
            machine, blank = self.machine, self.container.blank
            arguments = (blank.pid, blank.first_id, len(machine.root.layers), machine.spec.memory, self._root is None)
            await self._builder.call("renew_root", arguments)
            self._root = self._traces.files()
        self._ready, self._ending = False, None
        self._streams = self._this_call.enter_context(contextlib.closing(Streams()))
        self._request = self._this_call.enter_context(contextlib.closing(pipes.Input(b"", False, lambda: None)))
        self._answer = os.memfd_create("answer")
        self._this_call.callback(os.close, self._answer)
        reader, writer = os.pipe()
        self._request.connect(writer)
        try:
            with self._streams.theirs() as fds:
                socket.send_fds(self._control, [b"fork"], [*fds, reader, self._answer], socket.MSG_DONTWAIT)
        finally:
            os.close(reader)
        await self._wait(lambda: self._ready, FORK_TIMEOUT)
        if self.ended or not self._ready:
            raise InfrastructureError("the warm interpreter did not start a process for the call")

    async def call(self, program: Program, code: bytes, arguments: bytes, stdin: bytes) -> Run:
        assert self._interpreter
        if self.ended:
            raise InfrastructureError("the call's process was killed before its code began")
        token = os.urandom(16)  # so that code cannot complete by writing blindly to every descriptor
        fill(self._streams.stdin, stdin)
        self._streams.listen(program.max_output)
        watch = self.machine.watch()
        self._request.write(marshal.dumps((token, code, program.function, arguments), 4), True)
        watch.timed_out = not await self._wait(lambda: False, program.timeout)
        ending = self._ending
        if not ending or self._interpreter.ended.done() or self._traces.has_processes():
            self._interpreter.kill()
            await self._interpreter.ended
        run = self.judge(watch, ending or self._interpreter.ended.result(), self._streams)
        if not ending and run.exit.status not in ("timeout", "oom"):
            raise InfrastructureError(f"the warm interpreter ended while the call ran (code {run.exit.code})")
        if run.exit.status == "oom":
            self._interpreter.kill()
            await self._interpreter.ended
        answer = os.pread(self._answer, min(os.fstat(self._answer).st_size, len(token) + MAX_VALUE), 0)
        if run.ok and answer.startswith(token):
            run.completed, run.value = True, answer[len(token) :]
        return run

    @property
    def reusable(self) -> bool:
        return (
            self._ending is not None
            and self._interpreter is not None
            and not (self.killed or self._interpreter.ended.done())
            and self._traces.network() == self._network
        )

    async def destroy(self) -> None:
        self.kill()
        if self._interpreter:
            self._interpreter.kill()
            await self._interpreter.ended
        self._this_call.close()
        self._lasting.close()
        await super().destroy()
