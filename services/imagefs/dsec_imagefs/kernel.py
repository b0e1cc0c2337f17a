"""Mounting an EROFS file, by the best way that the running kernel has."""

import contextlib
import errno
import fcntl
import os
import struct
from pathlib import Path

from dsec_common import linux

_FLAGS = linux.MS_RDONLY | linux.MS_NODEV
_LOOP_CTL_GET_FREE, _LOOP_CONFIGURE = 0x4C82, 0x4C0A
_LOOP_CONFIG = struct.Struct("=II52xI240x")
"""The file, the block size and the flags of a `struct loop_config`."""
_READ_ONLY, _AUTOCLEAR, _DIRECT_IO = 1, 4, 16
_QUEUE = "1024"


def mount_erofs(image: Path, target: Path) -> None:
    """Direct reads keep file data out of the FUSE file's page cache, where it would be a second copy."""
    for options in ("directio", ""):  # Linux 6.13, 6.12
        try:
            linux.mount(str(image), str(target), "erofs", _FLAGS, options)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTBLK):
                raise
        else:
            return
    mount_on_loop(image, target)


def mount_on_loop(image: Path, target: Path) -> None:
    """The device frees itself when the last mount goes."""
    with open(image, "rb", buffering=0) as file, open("/dev/loop-control", "rb", buffering=0) as control:
        config = _LOOP_CONFIG.pack(file.fileno(), 4096, _READ_ONLY | _AUTOCLEAR | _DIRECT_IO)
        for _ in range(1000):  # another process may take or remove the free device first
            path = f"/dev/loop{fcntl.ioctl(control, _LOOP_CTL_GET_FREE)}"
            with contextlib.ExitStack() as stack:
                try:
                    fcntl.ioctl(stack.enter_context(open(path, "rb", buffering=0)), _LOOP_CONFIGURE, config)
                except OSError as error:
                    if error.errno not in (errno.EBUSY, errno.ENXIO, errno.ENOENT):
                        raise
                    continue
                linux.mount(path, str(target), "erofs", _FLAGS)
                return
    raise OSError(f"no loop device can be had: {path} is missing or busy")


def widen_fuse_queue(mount_point: Path, scratch: Path) -> None:
    """By default 12 reads that wait for the store would hold up all others."""
    linux.mount("fusectl", str(scratch), "fusectl")
    try:
        for name in ("max_background", "congestion_threshold"):
            (scratch / str(os.minor(mount_point.stat().st_dev)) / name).write_text(_QUEUE)
    finally:
        linux.umount(str(scratch), linux.MNT_DETACH)


def detach(target: Path) -> None:
    """Remove a mount and its directory, if they are there. Sandboxes keep their clones of it."""
    try:
        linux.umount(str(target), linux.MNT_DETACH)
    except OSError as error:
        if error.errno == errno.ENOENT:
            return
        if error.errno != errno.EINVAL:
            raise
    target.rmdir()
