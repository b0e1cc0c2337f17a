"""The keeper's end of a launcher."""

import asyncio
import marshal
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import dsec_common
import dsec_nodeagent
import dsec_schemas
from dsec_nodeagent.launcher.serve import MAX_MESSAGE
from dsec_schemas.errors import InfrastructureError

_PATH = sorted({str(Path(package.__path__[0]).parent) for package in (dsec_common, dsec_nodeagent, dsec_schemas)})
_IN_FLIGHT = 4
"""Few enough that the socket always has room, so sending never blocks."""


def small_python(module: str) -> list[str]:
    """The command that runs a module's `main` with the standard library and our own code alone, which starts fast."""
    code = f"import sys; sys.path += sys.argv[1:]; from {module} import main; main()"
    return [sys.executable, "-I", "-S", "-X", "utf8", "-c", code, *_PATH]


class Launcher:
    """Starts its process on first use, and again if that dies. With `filters` it serves sandboxes, else blanks."""

    module = "dsec_nodeagent.launcher.serve"

    def __init__(self, scratch: Path, init: str, filters: tuple[bytes, bytes] | None = None) -> None:
        self._settings = (str(scratch), init, filters)
        self._socket: socket.socket | None = None
        self._waiting: deque[asyncio.Future[tuple[Any, list[int]]]] = deque()
        self._slots = asyncio.Semaphore(_IN_FLIGHT)

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def open(self) -> socket.socket:
        if self._socket is None:
            ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            with theirs:
                argv = small_python(self.module)
                self._process = subprocess.Popen(argv, stdin=theirs.fileno(), env={}, cwd="/")
            ours.send(marshal.dumps(self._settings))
            asyncio.get_running_loop().add_reader(ours.fileno(), self._receive, ours)
            self._socket = ours
        return self._socket

    async def call(self, verb: str, arguments: tuple[Any, ...], fds: Sequence[int] = ()) -> tuple[Any, list[int]]:
        """Do not cancel this: the caller must learn of the process that it started."""
        async with self._slots:
            try:
                socket.send_fds(self.open(), [marshal.dumps((verb, arguments))], fds)
            except OSError as error:
                raise InfrastructureError(f"the launcher did not take a request: {error}") from None
            self._waiting.append(asyncio.get_running_loop().create_future())
            return await self._waiting[-1]

    def _receive(self, channel: socket.socket) -> None:
        try:
            message, fds, _, _ = socket.recv_fds(channel, MAX_MESSAGE, 1, socket.MSG_CMSG_CLOEXEC)
        except ConnectionError:
            message = b""
        if message:
            failure, result = marshal.loads(message)
            if failure:
                self._waiting.popleft().set_exception(InfrastructureError(f"the launcher failed: {failure}"))
            else:
                self._waiting.popleft().set_result((result, fds))
            return
        asyncio.get_running_loop().remove_reader(channel.fileno())
        channel.close()
        self._socket = None
        code = self._process.wait()
        while self._waiting:
            self._waiting.popleft().set_exception(InfrastructureError(f"the launcher ended with code {code}"))
