"""Templates: a guest that has booted and started its agent, saved before it has seen any image."""

import asyncio
import fcntl
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from dsec_nodeagent.vm.hardware import BaseFile, Boot
from dsec_nodeagent.vm.machine import Machine
from dsec_nodeagent.vm.remote import Remote
from dsec_schemas.errors import InfrastructureError

BOOT_TIMEOUT = 300
_BLOCK = 1 << 20
_ZERO_PAGES = re.compile(
    rb"(?:\0\0....[\x00\x10\x20\x30\x40\x50\x60\x70\x80\x90\xa0\xb0\xc0\xd0\xe0\xf0]\x22\0){512,}+", re.S
)
"""In QEMU's saved state, a run of records that each say "the next page is zero". It is longer than a page of data."""


async def await_boot(machine: Machine) -> None:
    """Until the agent of a guest that has just been started says so. Nothing else may be reading its port."""
    over: asyncio.Queue[str] = asyncio.Queue()
    remote = Remote(machine.port.fileno(), lambda: over.put_nowait(""), over.put_nowait)
    machine.on_end = lambda _: over.put_nowait("it stopped")
    try:
        failure = await asyncio.wait_for(over.get(), BOOT_TIMEOUT)
    except TimeoutError:
        failure = f"it took over {BOOT_TIMEOUT} s"
    finally:
        remote.close("it has booted")
    if failure:
        raise InfrastructureError(f"the guest did not boot: {failure}. Its console ends:\n{machine.console[-3000:]}")


async def make(machine: Machine, boot: Boot, target: Path) -> None:
    with open(target / "base", "w+b") as base, open(target / "state", "w+b") as state:
        base.truncate(machine.shape.base)
        os.fchmod(base.fileno(), 0o666)  # for QEMU, by descriptor: the directory is root's alone
        await machine.start(boot=boot, base=BaseFile(base.fileno(), written=True))
        await await_boot(machine)
        await machine.save(state.fileno())
        await machine.stop()
        os.fchmod(base.fileno(), 0o400)
    # To load such a record QEMU reads the page, and new memory is zero anyway.
    (target / "state").write_bytes(_ZERO_PAGES.sub(b"", (target / "state").read_bytes()))


def _data(path: Path) -> Iterator[tuple[int, bytes]]:
    with open(path, "rb") as file:
        for offset in range(0, path.stat().st_size, _BLOCK):
            if (block := file.read(_BLOCK)).count(0) < len(block):
                yield offset, block


def _sealed(path: Path) -> int:
    """QEMU opens a memory file for writing even to map it privately. Nobody can change this one."""
    fd = os.memfd_create("template", os.MFD_ALLOW_SEALING | os.MFD_CLOEXEC)
    try:
        os.ftruncate(fd, path.stat().st_size)
        for offset, block in _data(path):
            os.pwrite(fd, block, offset)
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
    except OSError:
        os.close(fd)
        raise
    return fd


@dataclass(frozen=True)
class Template:
    base: int
    state: int

    @classmethod
    def load(cls, directory: Path) -> "Template":
        """Blocks."""
        return cls(_sealed(directory / "base"), _sealed(directory / "state"))

    def close(self) -> None:
        os.close(self.base)
        os.close(self.state)
