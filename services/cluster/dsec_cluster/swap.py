"""The cluster's own swap file, which gives the memory of paused sandboxes somewhere to go."""

import contextlib
import fcntl
import os
import shutil
import struct
import subprocess
from pathlib import Path

from dsec_cluster import ClusterError, programs

FILE = "swap"
"""In the run directory, so whatever clears that away finds it."""
SPARE = 2**30
"""Bytes that it must leave free on its disk."""
_FS_IOC_SETFLAGS, _FS_NOCOW_FL = 0x40086602, 0x00800000


def _run(*command: str | Path) -> str | None:
    """The program's complaint, if it failed."""
    try:
        done = subprocess.run(command, env={"PATH": programs.SEARCH_PATH}, capture_output=True, errors="replace")
    except FileNotFoundError:
        return f"{command[0]} is not installed; apt install util-linux mount"
    return (done.stderr.strip() or f"{command[0]} failed") if done.returncode else None


def add(directory: Path, size: int) -> None:
    path = directory / FILE
    if size + SPARE > (free := shutil.disk_usage(directory).free):
        raise ClusterError(f"a swap file of {size:,} bytes would fill the disk: {directory} has {free:,} free")
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        with contextlib.suppress(OSError):  # btrfs needs it, and others do not have it
            fcntl.ioctl(file, _FS_IOC_SETFLAGS, struct.pack("l", _FS_NOCOW_FL))
        os.posix_fallocate(file.fileno(), 0, size)
    if complaint := _run("mkswap", path) or _run("swapon", path):
        raise ClusterError(
            f"cannot swap to {path} ({complaint}); --swap needs a DSEC_HOME on a local disk, with ext4, XFS or btrfs"
        )


def remove(directory: Path) -> None:
    """The kernel refuses to unlink a file that it swaps to."""
    path = directory / FILE
    try:
        path.unlink(missing_ok=True)
    except PermissionError:
        if complaint := _run("swapoff", path):
            raise ClusterError(f"cannot stop swapping ({complaint}); free some memory and run `dsec down`") from None
        path.unlink()
