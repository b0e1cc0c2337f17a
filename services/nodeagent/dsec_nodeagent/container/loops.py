"""Block devices on sparse files. A loop device costs more memory than an idle file system, so disks share one."""

import contextlib
import ctypes
import errno
import fcntl
import os
import struct
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

BLOCK = 4096
LEDGER = "loops"

_LOOP_CONFIGURE, _LOOP_CTL_REMOVE, _LOOP_CTL_GET_FREE = 0x4C0A, 0x4C81, 0x4C82
_AUTOCLEAR, _PARTITIONS, _DIRECT_IO = 4, 8, 16
_BLKPG, _ADD_PARTITION, _BLKDISCARD = 0x1269, 1, 0x1277


class Shelf:
    """A loop device with room for some partitions. Each is handed out once, so it never holds another's data.

    Once this is closed, the kernel lets go of the file when the last partition is unmounted.
    """

    def __init__(self, image: int, size: int, node_dir: Path) -> None:
        """It takes over `image`."""
        self._image, self._size, self._used = image, size, 0
        self._places = os.fstat(image).st_size // size
        try:
            self._device, self._name = _attach(image, node_dir)
        except OSError:
            os.close(image)
            raise

    @property
    def full(self) -> bool:
        return self._used == self._places

    def add(self, blocks: Iterable[tuple[int, bytes]]) -> str:
        """The device of a new partition that holds `blocks` at their offsets, and zeros elsewhere."""
        start = self._used * self._size
        self._used += 1
        for offset, block in blocks:
            os.pwrite(self._image, block, start + offset)
        partition = ctypes.create_string_buffer(struct.pack("qqi132x", start, self._size, self._used))
        request = struct.pack("iiiP", _ADD_PARTITION, 0, len(partition) - 1, ctypes.addressof(partition))
        fcntl.ioctl(self._device, _BLKPG, request)
        return f"{self._name}p{self._used}"

    def close(self) -> None:
        os.close(self._device)
        os.close(self._image)


def discard(partition: str, size: int) -> None:
    """Give an unmounted partition's room back to the host now, rather than with the whole shelf."""
    fd = os.open(partition, os.O_WRONLY | os.O_EXCL)
    try:
        fcntl.ioctl(fd, _BLKDISCARD, struct.pack("QQ", 0, size - size % BLOCK))
    finally:
        os.close(fd)


def _attach(image: int, node_dir: Path) -> tuple[int, str]:
    settings = struct.pack("II52xI240x", image, BLOCK, _AUTOCLEAR | _PARTITIONS | _DIRECT_IO)
    with open("/dev/loop-control", "rb", buffering=0) as control:
        for _ in range(1000):  # another thread or process may take or remove the free device first
            name = f"/dev/loop{fcntl.ioctl(control, _LOOP_CTL_GET_FREE)}"
            with open(node_dir / LEDGER, "a") as ledger:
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
