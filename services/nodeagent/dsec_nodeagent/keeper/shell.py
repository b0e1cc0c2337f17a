"""A shell that keeps its state from one command to the next.

It is an interactive shell that reads our lines on stdin. Each command is put in a memory file and sourced,
so nothing in it is ever quoted, and a syntax error or a failed expansion ends only that command. While it
runs, its stdin is empty and our descriptors are closed; the shell restores all of them afterwards, whatever
the command did. The next line reports the status on a pipe of its own, so no marker is ever in the output.
A shell that has ended, or no longer answers, is replaced, and the next result says so.
"""

import asyncio
import contextlib
import fcntl
import os
import re
import signal
import termios

from dsec_common.changes import Changes
from dsec_nodeagent.container import cgroups
from dsec_nodeagent.container.child import Child, Ending, Report
from dsec_nodeagent.keeper import pipes
from dsec_nodeagent.keeper.machine import KILLED, Machine, Watch
from dsec_nodeagent.keeper.operation import Operation
from dsec_nodeagent.keeper.process import shell_of
from dsec_schemas.operations import Command, Exit

PROBE_INTERVAL = 0.2
INTERRUPT_TRIES, INTERRUPT_PAUSE = 10, 0.03
_ANSWER = re.compile(rb"(\d{1,18}) (\d{1,3})")
_WEDGED = Ending(1, False, Report("run", 5, "the shell stopped answering and was ended"))


class Session:
    """One shell process."""

    child: Child

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._bash = shell_of(machine).endswith("bash")
        self._fds = range(70, 75) if self._bash else range(5, 10)  # sh has no descriptor above 9
        self._builtin = "\\builtin" if self._bash else "\\command"
        self._changes = Changes()
        self._closing = contextlib.ExitStack()
        self._number = self._status = 0
        self._answer: int | None = None

    async def start(self, command: Command) -> None:
        machine = self._machine
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            reader, self._lines = pipes.pipe()
            theirs.callback(os.close, reader)
            ours.callback(os.close, self._lines)
            os.set_blocking(self._lines, False)
            null = os.open(os.devnull, os.O_WRONLY)
            theirs.callback(os.close, null)
            fds, self._sources = [reader, null, null], []
            for sink in (None, None, self._hear):
                reader, writer = pipes.pipe()
                theirs.callback(os.close, writer)
                fds.append(writer)
                self._sources.append(pipes.Source(reader, sink))
                ours.callback(machine.linger, self._sources[-1])
            self._script = os.memfd_create("script")
            ours.callback(os.close, self._script)
            options = ["--noediting", "--norc"] if self._bash else []
            request = machine.request(command, [shell_of(machine), *options, *machine.login(command), "-i", "-s"])
            request["numbers"] = (0, 1, 2, *self._fds[:4])
            self.child = await machine.container.start(request, [*fds, self._script])
            self._closing = ours.pop_all()
        self.child.ended.add_done_callback(lambda _: self._changes.announce())
        # A shell takes SIGINT as its child's business unless the child dies of it, so a trap sends it later.
        self._say("unset HISTFILE; set +m; trap 'kill -INT $$' URG" + "; set +H +o history" * self._bash)

    def close(self) -> None:
        self.child.signal(signal.SIGKILL)
        self._closing.close()

    def _say(self, line: str) -> None:
        with contextlib.suppress(BrokenPipeError, BlockingIOError):  # seen as an end, or as silence
            os.write(self._lines, f"{line}\n".encode())

    def _ask_status(self) -> None:
        self._say(f"{self._builtin} echo {self._number} $? >&{self._fds[2]}")

    def _hear(self, data: bytes) -> None:
        for line in data[-4096:].splitlines():
            if self._answer is None and (match := _ANSWER.fullmatch(line)) and int(match[1]) == self._number:
                self._answer = int(match[2]) % 256
                self._changes.announce()

    def _settled(self) -> bool:
        return self._answer is not None or self.child.ended.done()

    async def run(self, op: Operation, command: Command, watch: Watch) -> Ending | None:
        """None if earlier commands have left the shell unable even to begin it."""
        await self._leave_jobs_behind()
        assert isinstance(command.command, str)
        os.ftruncate(self._script, 0)
        os.pwrite(self._script, command.command.encode() + b"\n", 0)
        os.utime(self._script, (0, 0))  # its access time then tells whether the shell has read it
        for stream, source in enumerate(self._sources[:2]):
            source.detach()  # what background jobs printed between commands belongs to neither
            op.attach(stream, source)
        out, err, status, script, copy = self._fds
        self._number += 1
        self._answer = None
        restore = f"({self._builtin} exit {self._status}) && :; " if self._status else ""
        self._say(
            f"{{ {restore}{self._builtin} . /proc/self/fd/{copy} "
            f"2>&{1 if command.merge_stderr else err} {err}>&-; }} "
            f"</dev/null >&{out} {copy}<&{script} {out}>&- {status}>&- {script}<&-"
        )
        self._ask_status()
        op.started, op.on_cancel = True, self._changes.announce
        try:
            ending = await self._await_end(op, command, watch)
        finally:
            op.sources = {}
            for source in self._sources[:2]:
                source.detach()
        if os.fstat(self._script).st_atime or watch.timed_out or op.cancelled or self._number == 1:
            return ending
        await self._end()
        return None

    async def _await_end(self, op: Operation, command: Command, watch: Watch) -> Ending:
        clock = self._machine.container.clock
        deadline, probed = watch.clock + command.timeout, False
        while not await self._changes.until(
            lambda: self._settled() or op.cancelled, min(PROBE_INTERVAL, clock.until(deadline))
        ):
            if clock.now() >= deadline:
                watch.timed_out = True
                break
            # A shell that reads an empty line is at its prompt. If it has not answered by then, it never will.
            if fcntl.ioctl(self._lines, termios.FIONREAD, bytes(4)) == bytes(4):
                self._sources[2].drain()
                if probed and not self._settled():
                    await self._end()
                    return _WEDGED
                probed = True
                self._say("")
        if not self._settled():
            await self._interrupt()
        self._sources[2].drain()
        if self._answer is None:
            return self.child.ended.result()
        self._status = self._answer
        return Ending(self._status, False, None)

    async def _leave_jobs_behind(self) -> None:
        """Have the shell alone in its cgroup, so that a timeout kills this command's processes and no others."""
        if self.child.others():
            container = self._machine.container
            old, self.child.cgroup = self.child.cgroup, container.new_cgroup()
            with contextlib.suppress(ProcessLookupError, FileNotFoundError):
                await asyncio.to_thread(cgroups.write, f"{self.child.cgroup}/cgroup.procs", self.child.pid)
            container.leave_cgroup(old)

    async def _interrupt(self) -> None:
        """End the command, and keep the shell if it comes back to its prompt."""
        self.child.signal(signal.SIGURG)
        for _ in range(INTERRUPT_TRIES):
            self.child.signal_others(signal.SIGKILL)
            await asyncio.sleep(INTERRUPT_PAUSE)
            if self._settled() and not self.child.others():
                return
            self._ask_status()  # sh forgets the lines that it had read ahead
        self.child.kill()
        await self.child.ended

    async def _end(self) -> None:
        self.child.signal(signal.SIGKILL)
        await self.child.ended


class Shell:
    """Runs one command at a time, in the order of arrival."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._session: Session | None = None
        self._turn = asyncio.Lock()
        self._has_run = False

    @property
    def pid(self) -> int | None:
        return self._session.child.pid if self._session else None

    async def run(self, op: Operation, command: Command) -> Exit:
        async with self._turn:
            watch, ending, fresh = self._machine.watch(), None, False
            if op.cancelled:
                ending = Ending(KILLED, True, None)
            while ending is None:
                if not self._session or self._session.child.ended.done():
                    self._drop()
                    session = Session(self._machine)
                    await session.start(command)
                    self._session, fresh = session, True
                ending = await self._session.run(op, command, watch)
            end = self._machine.exit(op, watch, ending, through_shell=True)
            end.fresh_shell, self._has_run = fresh and self._has_run, True
            return end

    def _drop(self) -> None:
        if self._session:
            self._session.close()
            self._session = None

    async def close(self) -> None:
        """Ends the shell, but not its background jobs."""
        if self._session:
            self._session.child.signal(signal.SIGKILL)
        async with self._turn:
            self._drop()
