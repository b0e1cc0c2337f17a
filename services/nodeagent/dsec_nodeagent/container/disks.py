"""The writable layer: a sparse ext4 image for each sandbox, on a loop device.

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
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from dsec_common import linux
from dsec_schemas.errors import Wrecked

BLOCK = 4096
REUSE_FILES, REUSE_BYTES = 200, 32 << 20
"""Up to this much, emptying a disk is quicker than making a new one. What was written to it, even if
deleted since, takes room on the host until it is destroyed."""

_LOOP_CONFIGURE, _LOOP_CTL_REMOVE, _LOOP_CTL_GET_FREE = 0x4C0A, 0x4C81, 0x4C82
_AUTOCLEAR, _DIRECT_IO = 4, 16
_SHUTDOWN, _WITHOUT_FLUSH = 0x8004587D, 2
_FEATURES = "none,extent,filetype,ext_attr,dir_index,dir_nlink,extra_isize,large_file,huge_file,flex_bg,uninit_bg"
OPTIONS = "noinit_itable,nobarrier,inode_readahead_blks=0,no_prefetch_block_bitmaps,noauto_da_alloc"
_ENV = {"PATH": "/usr/sbin:/sbin:/usr/bin:/bin"}
LEDGER = "loops"


@dataclass(slots=True)
class Disk:
    path: Path
    size: int
    empty: os.statvfs_result
    device: str = ""
    written: int = 0
    """By the device's earlier users."""


class Disks:
    def __init__(self, mounts: Path, node_dir: Path) -> None:
        self._mounts, self._node_dir = mounts, node_dir
        self._numbers = itertools.count()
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
        path = self._mounts / str(next(self._numbers))
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, image := self.image(size))
            device, name = self._attach(image)
            stack.callback(os.close, device)
            path.mkdir()
            linux.mount(name, str(path), "ext4", linux.MS_NODEV | linux.MS_NOATIME, OPTIONS)
            disk = Disk(path, size, os.statvfs(path), name, _written(name))
            lay_out(path)
            # The file system has its own copy of what it needs; drop the device's and the image's.
            for fd in (device, image):
                os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        return disk

    def _attach(self, image: int) -> tuple[int, str]:
        settings = struct.pack("II52xI240x", image, BLOCK, _AUTOCLEAR | _DIRECT_IO)
        with open("/dev/loop-control", "rb", buffering=0) as control:
            for _ in range(1000):  # another thread or process may take or remove the free device first
                name = f"/dev/loop{fcntl.ioctl(control, _LOOP_CTL_GET_FREE)}"
                with open(self._node_dir / LEDGER, "a") as ledger:
                    ledger.write(f"{name}\n")
                with contextlib.ExitStack() as stack:
                    try:
                        device = os.open(name, os.O_RDWR)
                        stack.callback(os.close, device)
                        fcntl.ioctl(device, _LOOP_CONFIGURE, settings)
                    except OSError as error:
                        if error.errno not in (errno.EBUSY, errno.ENXIO, errno.ENOENT):
                            raise
                        continue
                    stack.pop_all()
                    return device, name
        raise OSError(f"no loop device can be had: {name} is missing or busy")


def _written(device: str) -> int:
    with open(f"/sys/block/{os.path.basename(device)}/stat", "rb", buffering=0) as counters:
        return int(counters.read().split()[6]) * 512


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
    if disk.empty.f_ffree - now.f_ffree <= REUSE_FILES and written - disk.written <= REUSE_BYTES:
        with contextlib.suppress(OSError):
            shutil.rmtree(f"{disk.path}/upper")
            shutil.rmtree(f"{disk.path}/work")
            lay_out(disk.path)
            return True
    destroy(disk.path)
    return False


def destroy(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        fcntl.ioctl(fd, _SHUTDOWN, struct.pack("I", _WITHOUT_FLUSH))  # nobody will read what is still unwritten
    finally:
        os.close(fd)
    linux.umount(str(path), linux.MNT_DETACH)
    path.rmdir()


def remove_loop_devices(node_dir: Path) -> None:
    """Remove the unused loop devices that this node made the kernel add."""
    ledger = node_dir / LEDGER
    if not ledger.exists():
        return
    standing = int(Path("/sys/module/loop/parameters/max_loop").read_text()) or 8
    numbers = {int(name.removeprefix("/dev/loop")) for name in ledger.read_text().split()}
    deadline = time.monotonic() + 5

    def remove(number: int) -> None:
        while time.monotonic() < deadline + len(numbers) / 100:
            try:
                fcntl.ioctl(control, _LOOP_CTL_REMOVE, number)
            except OSError as error:
                backing = Path(f"/sys/block/loop{number}/loop/backing_file")
                with contextlib.suppress(OSError):  # ours, and about to be let go
                    if error.errno == errno.EBUSY and backing.read_text().startswith(f"{node_dir}/"):
                        time.sleep(0.02)
                        continue
            return

    with open("/dev/loop-control", "rb", buffering=0) as control, ThreadPoolExecutor(64) as pool:
        list(pool.map(remove, [number for number in numbers if number >= standing]))
