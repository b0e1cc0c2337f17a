"""The keeper's end of `dsec_nodeagent.changes`."""

import asyncio
import contextlib
import marshal
import os
import signal
from typing import Any

from dsec_nodeagent.container.launcher import Launcher


class Comparison:
    """One running comparison. Its `verdict` is an exit code and a message."""

    def __init__(self, pid: int, reader: int) -> None:
        self._loop, self._reader = asyncio.get_running_loop(), reader
        self._pidfd: int | None = os.pidfd_open(pid)
        self.verdict: asyncio.Future[tuple[int, str]] = self._loop.create_future()
        self._loop.add_reader(reader, self._hear)
        self._loop.add_reader(self._pidfd, self._reap, self._pidfd)

    def _hear(self) -> None:
        self._loop.remove_reader(self._reader)
        said = os.read(self._reader, 4096)
        os.close(self._reader)
        self.verdict.set_result(marshal.loads(said) if said else (1, "cut off"))

    def _reap(self, pidfd: int) -> None:
        self._loop.remove_reader(pidfd)
        os.waitid(os.P_PIDFD, pidfd, os.WEXITED)
        os.close(pidfd)
        self._pidfd = None

    def kill(self) -> None:
        if self._pidfd is not None:
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._pidfd, signal.SIGKILL)


class Comparer(Launcher):
    module = "dsec_nodeagent.changes.program"

    async def start(self, output: int, *job: Any) -> Comparison:
        """`job` is the action, the old and the new layers, and where a sieve writes."""
        reader, writer = os.pipe()
        with open(os.memfd_create("job"), "wb", buffering=0) as note, open(writer, "wb", buffering=0):
            try:
                note.write(marshal.dumps(job))
                pid, _ = await self.call("compare", (), [note.fileno(), output, writer])
            except BaseException:
                os.close(reader)
                raise
        return Comparison(pid, reader)
