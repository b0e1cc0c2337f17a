"""The writable layer: a sparse ext4 file system for each sandbox, in a part of a loop device.

The kernel enforces its size with ENOSPC, and what one sandbox does to its file system touches no other's.
The image has no name, and the loop device lets go of it on unmount, so a crash leaves no data behind.
All of this blocks: call it in a thread.
"""

import contextlib
import errno
import fcntl
import functools
import itertools
import os
import shutil
import struct
import subprocess
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from dsec_common import linux
from dsec_nodeagent.container import loops
from dsec_nodeagent.container.loops import BLOCK as BLOCK
from dsec_schemas.errors import Wrecked
from dsec_schemas.sandboxes import Limits

SHELF = 32
REUSE_FILES, REUSE_BYTES = 200, 32 << 20
"""Up to this much, emptying a disk is quicker than making a new one. What was written to it, even if
deleted since, takes room on the host until it is destroyed."""

_SHUTDOWN, _WITHOUT_FLUSH = 0x8004587D, 2
_FEATURES = "none,extent,filetype,ext_attr,dir_index,dir_nlink,extra_isize,large_file,huge_file,flex_bg,uninit_bg"
OPTIONS = "noinit_itable,nobarrier,inode_readahead_blks=0,no_prefetch_block_bitmaps,noauto_da_alloc"
_ENV = {"PATH": "/usr/sbin:/sbin:/usr/bin:/bin"}


@dataclass(slots=True)
class Disk:
    path: Path
    size: int
    empty: os.statvfs_result
    device: str = ""
    written: int = 0
    """By the device's earlier users."""
    complaints: int = 0
    """Those of the kernel's that `lost_writes` has looked into."""
    damaged: bool = False


class Disks:
    def __init__(self, mounts: Path, node_dir: Path) -> None:
        self._mounts, self._node_dir = mounts, node_dir
        self._numbers = itertools.count()
        self._shelves: dict[int, loops.Shelf] = {}
        self._shelving = threading.Lock()
        self._formatted = functools.lru_cache(16)(self._format)

    def _new_image(self, size: int) -> int:
        fd = os.open(self._node_dir, os.O_TMPFILE | os.O_RDWR, 0o600)
        os.ftruncate(fd, size - size % BLOCK)
        return fd

    def _format(self, size: int) -> list[tuple[int, bytes]]:
        """The few blocks of an empty file system that are not zero, with their offsets."""
        with open(self._new_image(size), "rb", buffering=0) as image:
            fd = image.fileno()
            argv = ["mke2fs", "-qF", "-b", str(BLOCK), "-I", "256", "-i", "8192", "-m", "0", "-G", "256"]
            argv += [
                "-O",
                f"{_FEATURES},sparse_super,sparse_super2",
                "-E",
                "num_backup_sb=0,lazy_itable_init=1",
            ]
            done = subprocess.run([*argv, f"/proc/self/fd/{fd}"], pass_fds=[fd], env=_ENV, capture_output=True)
            if done.returncode:
                raise OSError(f"mke2fs: {done.stderr.decode(errors='replace').strip()}")
            blocks: list[tuple[int, bytes]] = []
            offset = 0
            while True:
                try:
                    offset = os.lseek(fd, offset, os.SEEK_DATA)
                except OSError as error:
                    if error.errno == errno.ENXIO:
                        return blocks
                    raise
                if (block := os.pread(fd, BLOCK, offset)).strip(b"\0"):
                    blocks.append((offset, block))
                offset += BLOCK

    def image(self, size: int) -> int:
        """A nameless file that holds an empty file system."""
        blocks, fd = self._formatted(size), self._new_image(size)
        try:
            for offset, block in blocks:
                os.pwrite(fd, block, offset)
        except OSError:
            os.close(fd)
            raise
        return fd

    def make(self, size: int) -> Disk:
        path, blocks, whole = self._mounts / str(next(self._numbers)), self._formatted(size), size - size % BLOCK
        path.mkdir()
        with self._shelving:
            if not (shelf := self._shelves.pop(size, None)):
                places = SHELF if size == Limits().disk else 1  # an odd size may never come again
                shelf = loops.Shelf(self._new_image(whole * places), whole, self._node_dir)
            try:
                name = shelf.add(blocks)
                linux.mount(name, str(path), "ext4", linux.MS_NODEV | linux.MS_NOATIME, OPTIONS)
            finally:
                if shelf.full:
                    shelf.close()
                else:
                    self._shelves[size] = shelf
        with contextlib.suppress(OSError):  # else the first write loads 8 KiB of bitmaps for every 128 MiB
            Path("/sys/fs/ext4", os.path.basename(name), "mb_prefetch").write_text("1")
        disk = Disk(path, size, os.statvfs(path), name, _written(name))
        lay_out(path)
        return disk


def _written(device: str) -> int:
    with open(f"/sys/class/block/{os.path.basename(device)}/stat", "rb", buffering=0) as counters:
        return int(counters.read().split()[6]) * 512


def complaints(disk: Disk) -> int:
    """How often the kernel has complained of it, as it does when the host has no room for a write. Does not block."""
    count = 0
    for name in ("warning_count", "errors_count") if disk.device else ():
        with open(f"/sys/fs/ext4/{os.path.basename(disk.device)}/{name}", "rb", buffering=0) as counter:
            count += int(counter.read(32))
    return count


def lost_writes(disk: Disk) -> bool:
    """A sandbox can cause complaints by itself, but no failure of the device."""
    disk.complaints, fd = complaints(disk), os.open(disk.path, os.O_RDONLY)
    try:
        disk.damaged |= bool(linux.libc.syncfs(fd))
    finally:
        os.close(fd)
    return disk.damaged


def lay_out(path: Path) -> None:
    os.mkdir(f"{path}/upper")
    os.chmod(f"{path}/upper", 0o755)
    os.mkdir(f"{path}/work")


def copy(source: str, target: str) -> None:
    """With overlayfs' whiteouts and marks. The source must stand still: `cp` then follows no link."""
    argv = ["cp", "-aT", "--preserve=xattr", source, target]
    done = subprocess.run(argv, env=_ENV, capture_output=True)
    if done.returncode:
        cause = done.stderr.decode(errors="replace").replace(source, "")
        raise Wrecked(f"cannot copy the sandbox's files: {cause[:200]} ... {cause[-100:]}")


def wipe(disk: Disk) -> bool:
    """Empty a lightly used disk for another sandbox. Otherwise destroy it, and return False."""
    now = os.statvfs(disk.path)
    written = _written(disk.device) + (disk.empty.f_bfree - now.f_bfree) * BLOCK
    light = disk.empty.f_ffree - now.f_ffree <= REUSE_FILES and written - disk.written <= REUSE_BYTES
    if light and not complaints(disk):
        with contextlib.suppress(OSError):
            shutil.rmtree(f"{disk.path}/upper")
            shutil.rmtree(f"{disk.path}/work")
            lay_out(disk.path)
            return True
    destroy(disk)
    return False


def destroy(disk: Disk) -> None:
    pin = os.open(disk.device, os.O_RDONLY)  # or the device might go, and its name to another's disk
    try:
        unmount(disk.path)
        for _ in range(100):
            try:
                return loops.discard(f"/proc/self/fd/{pin}", disk.size)
            except OSError as error:
                if error.errno != errno.EBUSY:  # a host that cannot punch holes
                    break
                time.sleep(0.02)  # the kernel has not let go of it yet
        return None
    finally:
        os.close(pin)


def unmount(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        fcntl.ioctl(fd, _SHUTDOWN, struct.pack("I", _WITHOUT_FLUSH))  # nobody will read what is still unwritten
    finally:
        os.close(fd)
    linux.umount(str(path), linux.MNT_DETACH)
    path.rmdir()
