"""What a keeper's VMs of both kinds share: the payload, the templates, and the making of a machine."""

import asyncio
import contextlib
import os
import re
from collections import defaultdict
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from dsec_common import virtualization
from dsec_nodeagent.container.loops import LEDGER
from dsec_nodeagent.keeper.backend import Host
from dsec_nodeagent.vm import cache, drives, payload, template
from dsec_nodeagent.vm.dump import Dump
from dsec_nodeagent.vm.hardware import QEMU_MEMORY, Boot, DiskFile, Files, Shape
from dsec_nodeagent.vm.machine import Machine
from dsec_nodeagent.vm.settings import VmSettings
from dsec_schemas.fields import GIB, MIB, new_id
from dsec_schemas.sandboxes import Spec
from dsec_schemas.subjects import SYSTEM, owner

TEMPLATE_IDLE = 600
"""A template leaves memory when no guest has started from it for this long, and its last copy has ended."""
QEMU_THREADS, QEMU_CPU = 256, 0.5
"""Beyond one thread and one CPU for each of the guest's."""
_LARGEST_DISK = 2048 * GIB


class _Loaded(NamedTuple):
    dump: Dump
    closing: contextlib.ExitStack
    timer: asyncio.TimerHandle


class Workshop:
    boot: Boot
    payload: int

    def __init__(self, host: Host) -> None:
        self._host = host
        self.settings = VmSettings()
        self.kvm = virtualization.accelerator() == "kvm"
        self._root = host.directory / "vm/payload"
        """Not among the keeper's disks, which are shut down at its end: other nodes share this file system."""
        self._opening = asyncio.Lock()
        self._payload_name = ""
        self._waiter = ThreadPoolExecutor(64)
        """Its threads wait for a build, which itself needs the loop's."""
        self._templates: dict[Shape, _Loaded] = {}
        self._making: dict[Shape, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def open(self) -> None:
        async with self._opening:
            if not self._payload_name:
                await asyncio.to_thread(self._open)

    def _open(self) -> None:
        built = payload.build(self.settings.kernel)
        self._root.mkdir(parents=True, exist_ok=True)
        cache.run("mount", "--no-mtab", "-t", "ext4", "-o", "loop,ro,nodev,nosuid", built / "root", self._root)
        device = os.stat(self._root).st_dev
        with open(self._host.settings.node_dir / LEDGER, "a") as ledger:
            ledger.write(f"/dev/{Path(f'/sys/dev/block/{os.major(device)}:{os.minor(device)}').resolve().name}\n")
        kernel, initrd, self.payload = (os.open(built / name, os.O_RDONLY) for name in ("vmlinuz", "initrd", "root"))
        self.boot, self._payload_name = Boot(kernel, initrd), built.name

    async def machine(
        self, name: str, project: str, spec: Spec, shape: Shape, files: Files, closing: contextlib.ExitStack
    ) -> Machine:
        """It takes over `closing`."""
        limits = Spec.model_construct(  # its disk has the size that is kept ready, and QEMU may write nowhere in it
            image=spec.image,
            qos=spec.qos,
            job=spec.job,
            # A fork that writes to a hole in its parent's memory file fills that too.
            memory=(shape.base + shape.rest) * (2 if spec.origin and not spec.origin.grader else 1) + QEMU_MEMORY,
            cpu=(spec.cpu if files.own_disk else shape.cpus) + QEMU_CPU,
            pids=shape.cpus + QEMU_THREADS,
        )
        largest_file = spec.disk if files.own_disk else 2 * spec.disk * 65 // 64 + 8 * MIB  # with qcow2's tables
        files.mergeable = owner(project) == self.settings.merge_project
        jail = await self._host.runtime.create(name, project, limits, [str(self._root)], "/")
        try:
            return Machine(jail, shape, files, largest_file, closing)
        except OSError:
            await jail.destroy()
            raise

    @contextlib.asynccontextmanager
    async def template(self, shape: Shape) -> AsyncIterator[Dump]:
        loop = asyncio.get_running_loop()
        async with self._making[shape]:
            if held := self._templates.get(shape):
                held.timer.cancel()
                saved, closing = held.dump, held.closing
            else:
                with contextlib.ExitStack() as stack:
                    directory = await loop.run_in_executor(self._waiter, self._template_directory, shape, loop)
                    saved, closing = await asyncio.to_thread(template.load, stack, directory), stack.pop_all()
            timer = loop.call_later(TEMPLATE_IDLE, lambda: self._templates.pop(shape).closing.close())
            self._templates[shape] = _Loaded(saved, closing, timer)
        with contextlib.ExitStack() as own:
            yield saved.duplicate(own)

    def _template_directory(self, shape: Shape, loop: asyncio.AbstractEventLoop) -> Path:
        """A saved guest expects the CPU that it booted on, and the rate of its clock."""

        def build(path: Path) -> None:
            asyncio.run_coroutine_threadsafe(self._make(shape, path), loop).result()

        return cache.entry("template", (self._payload_name, shape, processor()), build)

    async def _make(self, shape: Shape, target: Path) -> None:
        """Its disks are as large as any. A copy believes that they still are, and finds a file system at the start."""
        with contextlib.ExitStack() as closing:
            node_dir = self._host.settings.node_dir
            disks = [[DiskFile(drives.scratch(closing, node_dir, _LARGEST_DISK), "raw", 0)] for _ in range(2)]
            files = Files(self.payload, disks)
            machine = await self.machine(f"template-{new_id()}", SYSTEM, Spec(image="-"), shape, files, closing)
        try:
            await template.make(machine, self.boot, target)
        finally:
            await machine.destroy()


def processor() -> list[str]:
    return re.findall(r"^(?:model name|flags)\s*:.*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)[:2]


_workshops: dict[Path, Workshop] = {}


def of(host: Host) -> Workshop:
    if host.directory not in _workshops:
        _workshops[host.directory] = Workshop(host)
    return _workshops[host.directory]
