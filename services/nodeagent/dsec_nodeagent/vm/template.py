"""Templates: a guest that has booted and started its agent, saved before it has seen any image."""

import asyncio
import contextlib
import os
from pathlib import Path

from dsec_nodeagent.vm import drives, dump
from dsec_nodeagent.vm.hardware import Boot
from dsec_nodeagent.vm.machine import Machine
from dsec_nodeagent.vm.remote import Remote
from dsec_schemas.errors import InfrastructureError

BOOT_TIMEOUT = 300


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
    await machine.start(boot=boot)
    await await_boot(machine)
    with contextlib.ExitStack() as closing:
        whole = drives.scratch(closing, target)
        await machine.save(whole)
        await machine.stop()
        base, stream = (closing.enter_context(open(target / name, "wb")).fileno() for name in ("base", "stream"))
        os.ftruncate(base, machine.shape.base)
        await asyncio.to_thread(dump.sift, whole, stream, {}, {"base": base})


def load(closing: contextlib.ExitStack, directory: Path) -> dump.Dump:
    """Blocks."""
    with open(directory / "base", "rb") as file:
        base = dump.memory_file(closing, os.fstat(file.fileno()).st_size)
        for start, end in drives.extents(file.fileno()):
            for offset in range(start, end, 1 << 20):
                os.pwrite(base, os.pread(file.fileno(), min(1 << 20, end - offset), offset), offset)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    dump.seal(base)
    return dump.Dump(drives.owned(closing, os.open(directory / "stream", os.O_RDONLY)), {"base": base})
