"""Joining this process's standard streams, or its terminal, to a command in a sandbox."""

import contextlib
import os
import queue
import select
import signal
import termios
import threading
import tty
from collections.abc import Callable, Iterator

import dsec

STDIN, STDOUT, STDERR = 0, 1, 2


def size() -> tuple[int, int]:
    """Rows and columns."""
    for fd in (STDIN, STDOUT, STDERR):
        with contextlib.suppress(termios.error):
            if all(found := termios.tcgetwinsize(fd)):
                return found
    return 24, 80


def _in_background(work: Callable[[], None]) -> None:
    """Its errors are dropped: the output's reader meets the same ones, and reports them."""

    def run() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # signals must wake the main thread
        with contextlib.suppress(dsec.Error):
            work()

    threading.Thread(target=run, daemon=True).start()


def _read() -> bytes:
    try:
        select.select([STDIN], [], [])  # the descriptor may be non-blocking
        return os.read(STDIN, 1 << 19)
    except OSError:  # closed, or a terminal that has hung up
        return b""


def send_input(process: "dsec.Process") -> None:
    def send() -> None:
        while data := _read():
            process.write(data)
        process.close_stdin()

    _in_background(send)


def print_output(process: "dsec.Process") -> None:
    for chunk in process.stream():
        fd, rest = STDOUT if chunk.stream == "stdout" else STDERR, memoryview(chunk.data)
        while rest:
            try:
                rest = rest[os.write(fd, rest) :]
            except BlockingIOError:
                select.select([], [fd], [])


@contextlib.contextmanager
def raw(process: "dsec.Process") -> Iterator[None]:
    """Every key, Ctrl-C included, goes to the command, and its terminal follows the size of this one."""
    changes: queue.SimpleQueue[None] = queue.SimpleQueue()

    def follow() -> None:
        while True:
            process.resize(*size())
            changes.get()

    saved = termios.tcgetattr(STDIN)
    previous = signal.signal(signal.SIGWINCH, lambda *_: changes.put(None))
    try:
        tty.setraw(STDIN, termios.TCSADRAIN)  # keeps what was typed ahead
        _in_background(follow)
        yield
    finally:
        signal.signal(signal.SIGWINCH, previous)
        with contextlib.suppress(termios.error):
            termios.tcsetattr(STDIN, termios.TCSADRAIN, saved)
