"""Whether a node's layers could be read while a command ran.

A failed read reaches a program as `EIO` or `SIGBUS`, and would pass for the program's own failure. So the
FUSE process leaves marks in `node_dir/health`, before the read returns, and whoever ran the command looks:

    fuse              the process's start time; it holds a lock on this file while it lives
    <digest>.failed   the time and cause of the layer's last failed read
    <digest>.stalled  the start and end of the layer's last stall; the end is `inf` while it lasts
"""

import contextlib
import fcntl
import math
import os
import time
from collections.abc import Sequence
from pathlib import Path

_CLOCK_TICK = 0.05
"""File times come from a coarse clock, which lags `time.time()` by less than this."""

_STALL_SHARE = 0.25
"""A stall that is over explains a timeout only if it took this share of the command's time."""


def problem(node_dir: Path, layers: Sequence[str], since: float, timed_out: bool) -> str | None:
    """Why the result of a command that started at `since` cannot be trusted, if it cannot."""
    if broken(node_dir, layers, since):
        return "the process that serves this node's layers died while the command ran"
    try:
        if not timed_out and os.stat(f"{node_dir}/health").st_mtime < since - _CLOCK_TICK:
            return None
    except FileNotFoundError:
        return None
    now = time.time()
    for layer in layers:
        when, cause = _read(node_dir, f"{layer}.failed")
        if when >= since:
            return f"a read of layer {layer[:12]} failed while the command ran: {cause}"
        if timed_out:
            start, end = _read(node_dir, f"{layer}.stalled")
            if end and float(end) - max(start, since) >= _STALL_SHARE * (now - since):
                return f"the command timed out while reads of layer {layer[:12]} waited for the layer store"
    return None


def broken(node_dir: Path, layers: Sequence[str], mounted_before: float) -> bool:
    """Whether the FUSE process behind a sandbox created at that time has died. One serves every layer."""
    try:
        fd = os.open(f"{node_dir}/health/fuse", os.O_RDONLY)
    except FileNotFoundError:
        return False
    try:
        fcntl.lockf(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return float(os.read(fd, 64).split()[0]) > mounted_before
    else:
        return True
    finally:
        os.close(fd)


def mark_alive(node_dir: Path) -> None:
    """Call once. A dying process drops this kind of lock before the kernel fails its FUSE requests."""
    (node_dir / "health").mkdir(exist_ok=True)
    draft = node_dir / "health/fuse.new"
    fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644)
    fcntl.lockf(fd, fcntl.LOCK_EX)
    os.write(fd, f"{time.time()!r}".encode())
    draft.replace(node_dir / "health/fuse")


def mark_failed(node_dir: Path, layer: str, cause: str) -> None:
    _write(node_dir, f"{layer}.failed", time.time(), cause)


def mark_stalled(node_dir: Path, layer: str, start: float, end: float = math.inf) -> None:
    with contextlib.suppress(OSError):  # a full disk must not fail a read that is only slow
        _write(node_dir, f"{layer}.stalled", start, repr(end))


def _write(node_dir: Path, name: str, when: float, text: str) -> None:
    draft = node_dir / "health/new"
    draft.write_text(f"{when!r} {text}", "utf-8", "replace")
    draft.replace(node_dir / "health" / name)


def _read(node_dir: Path, name: str) -> tuple[float, str]:
    try:
        when, _, text = (node_dir / "health" / name).read_text("utf-8").partition(" ")
    except FileNotFoundError:
        return -math.inf, ""
    return float(when), text
