"""The guest's own kernel and devices."""

import fcntl
import glob
import os
import struct
import time
from pathlib import Path

from dsec_nodeagent.vm.link import PORT, Refresh

_RNDADDENTROPY, _RNDRESEEDCRNG = 0x40085203, 0x5207
_PATIENCE = 120


def _await_path(*patterns: str) -> str:
    """Drivers find their devices in the background."""
    deadline = time.monotonic() + _PATIENCE
    while not (found := [path for pattern in patterns for path in glob.glob(pattern)]):
        if time.monotonic() > deadline:
            raise OSError(f"no device has appeared at {patterns[0]}")
        time.sleep(0.002)
    return found[0]


def open_port() -> int:
    _await_path("/sys/class/virtio-ports/*/name")
    for name in Path("/sys/class/virtio-ports").glob("*/name"):
        if name.read_text().strip() == PORT:
            return os.open(_await_path(f"/dev/{name.parent.name}"), os.O_RDWR)
    raise OSError(f"this machine has no serial port named {PORT}")


def add_memory() -> None:
    """Last of all before a template is saved, so that next to nothing is in it."""
    for state in sorted(Path("/sys/devices/system/memory").glob("memory*/state")):
        if state.read_text().startswith("offline"):
            state.write_text("online_kernel")


def scan_bus() -> None:
    Path("/sys/bus/pci/rescan").write_text("1")


def block_device(slot: str, dax: bool) -> str:
    below = "ndbus*/region*/namespace*/block/*" if dax else "block/*"
    name = os.path.basename(_await_path(f"/sys/devices/pci0000:00/0000:00:{slot}/virtio*/{below}"))
    return _await_path(f"/dev/{name}")


def refresh(fresh: Refresh) -> None:
    time.clock_settime_ns(time.CLOCK_REALTIME, fresh.time_ns)
    seed = bytes.fromhex(fresh.entropy)
    with open("/dev/urandom", "wb", buffering=0) as device:
        fcntl.ioctl(device, _RNDADDENTROPY, struct.pack("ii", 8 * len(seed), len(seed)) + seed)
        fcntl.ioctl(device, _RNDRESEEDCRNG)
