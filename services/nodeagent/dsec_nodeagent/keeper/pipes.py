"""The keeper's ends of a process's pipes, on the event loop."""

import asyncio
import contextlib
import fcntl
import os
from collections.abc import Callable

SMALL, LARGE = 1 << 16, 1 << 20
_DISCARD_PAUSE = 0.01


def pipe() -> tuple[int, int]:
    """Open to every user, so that `>/dev/stderr` works inside after `su` too."""
    reader, writer = os.pipe()
    os.fchmod(reader, 0o666)
    return reader, writer


def _enlarge(fd: int) -> None:
    with contextlib.suppress(OSError):  # a terminal, or a host that allows less
        fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, LARGE)


class Source:
    """Reads a descriptor into `sink`. Without one it discards, slowly, so that the writer neither dies nor hogs us."""

    def __init__(self, fd: int, sink: Callable[[bytes], None] | None = None) -> None:
        os.set_blocking(fd, False)
        self.fd, self.sink = fd, sink
        self.closed = self._reading = False
        self._size = SMALL
        self._loop = asyncio.get_running_loop()
        self.resume()

    def resume(self) -> None:
        if not self._reading and not self.closed:
            self._reading = True
            self._loop.add_reader(self.fd, self._read)

    def pause(self) -> None:
        if self._reading:
            self._reading = False
            self._loop.remove_reader(self.fd)

    def _read(self) -> int:
        try:
            data = os.read(self.fd, self._size)
        except BlockingIOError:
            return 0
        except OSError:  # a terminal says EIO when its other side has closed
            data = b""
        if not data:
            self.close()
        elif self.sink:
            self.sink(data)
        else:
            self.pause()
            self._loop.call_later(_DISCARD_PAUSE, self.resume)
        if len(data) == SMALL == self._size:
            self._size = LARGE
            _enlarge(self.fd)
        return len(data)

    def drain(self) -> None:
        """Take what has been written so far. A background job may write for ever, so stop at one pipe's worth."""
        budget = LARGE
        while budget > 0 and not self.closed and (size := self._read()):
            budget -= size

    def detach(self) -> None:
        self.drain()
        self.sink = None
        self.resume()

    def close(self) -> None:
        if not self.closed:
            self.pause()
            self.closed = True
            os.close(self.fd)


class Input:
    """Bytes on their way to a process, which may not have started yet. `changed` is called as they leave."""

    def __init__(self, data: bytes, ended: bool, changed: Callable[[], None]) -> None:
        self.pending = bytearray(data)
        self.ended = ended
        self._changed = changed
        self._fd: int | None = None
        self._watching = False

    def connect(self, fd: int) -> None:
        os.set_blocking(fd, False)
        self._fd = fd
        self._flush()

    def write(self, data: bytes, end: bool) -> None:
        rest = memoryview(data)
        if rest and not self.pending and self._fd is not None:  # what the pipe takes at once is never copied
            with contextlib.suppress(OSError):  # `_flush` meets the same error
                rest = rest[os.write(self._fd, rest) :]
        self.pending += rest
        self.ended |= end
        self._flush()

    def _flush(self) -> None:
        if self._fd is None:
            return
        try:
            if self.pending:
                del self.pending[: os.write(self._fd, self.pending)]
        except BlockingIOError:
            pass
        except OSError:  # nothing reads it any more
            self.pending.clear()
            self.ended = True
        if self.pending and not self._watching:
            _enlarge(self._fd)
            asyncio.get_running_loop().add_writer(self._fd, self._flush)
            self._watching = True
        elif not self.pending:
            self._unwatch()
            if self.ended:
                self.close()
        self._changed()

    def _unwatch(self) -> None:
        if self._watching and self._fd is not None:
            asyncio.get_running_loop().remove_writer(self._fd)
            self._watching = False

    def close(self) -> None:
        self._unwatch()
        if self._fd is not None:
            os.close(self._fd)
        self._fd, self.ended = None, True
        self.pending.clear()
        self._changed()
