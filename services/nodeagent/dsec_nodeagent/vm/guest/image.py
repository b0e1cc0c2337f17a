"""A guest that runs an image: the sandbox is a container, the only one that this kernel will have.

It is as far made as it can be before a template is saved. So its code cannot reach the agent here either.
"""

import contextlib
import json
import os
import shutil
import socket
import tempfile
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from dsec_common import linux
from dsec_common.settings import Settings
from dsec_nodeagent.container import disks
from dsec_nodeagent.container.runtime import Frozen, Runtime, Stock
from dsec_nodeagent.keeper.states import Lineage
from dsec_nodeagent.network import devices
from dsec_nodeagent.vm.guest import system
from dsec_nodeagent.vm.link import Setup
from dsec_schemas.errors import InfrastructureError

T = TypeVar("T")

_CLONE_FS = 0x200
_DISK, _SPARE_DISK = "/dev/vda", "/dev/vdb"
_GRADER = "grader.json"


def _mount(device: str, target: Path) -> None:
    target.mkdir()
    linux.mount(device, str(target), "ext4", linux.MS_NODEV | linux.MS_NOATIME, disks.OPTIONS)


class ImageRuntime(Runtime):
    def __init__(self, settings: Settings, directory: Path) -> None:
        super().__init__(settings, 0, directory)
        self._disk_path = directory / "disk"
        self._spare_path = directory / "spare"

    async def warm_up(self) -> None:
        self.launcher.open()
        self._blank = await self._make_blank()
        self._blanks.ready.append(self._blank)
        self._inside(linux.CLONE_NEWNS, self._hand_over_kernel)
        with contextlib.suppress(InfrastructureError):  # any answer shows that it has started
            await self.launcher.call("start", ("", [], False), [0, 0, 0])

    def _inside(self, namespace: int, work: Callable[[], T]) -> T:
        def enter() -> T:
            linux.unshare(_CLONE_FS)
            linux.setns(self._blank.pidfd, namespace)
            return work()

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(enter).result()

    def _hand_over_kernel(self) -> None:
        """The kernel is the sandbox's own, to halt or to crash."""
        linux.umount("/proc/sysrq-trigger")
        os.chown("/proc/sysrq-trigger", self._blank.first_id, self._blank.first_id)

    def rename(self, hostname: str) -> None:
        """In place, because the root may already be mounted above these files."""
        blank = self._blank
        self._inside(linux.CLONE_NEWUTS, lambda: socket.sethostname(hostname))
        for name in ("hostname", "hosts"):
            with open(f"/proc/{blank.pid}/root/stage/top/etc/{name}", "r+b", buffering=0) as file:
                os.pwrite(file.fileno(), file.readall().replace(blank.hostname.encode(), hostname.encode()), 0)
        blank.hostname = hostname

    def open_network(self) -> int:
        with contextlib.ExitStack() as closing:
            fd = self._inside(linux.CLONE_NEWNET, lambda: devices.tun(closing))
            devices.name_the_resolver(self._blank.pid)
            closing.pop_all()
        return fd

    def plug(self, setup: Setup) -> None:
        system.scan_bus()
        _mount(_DISK, self._disk_path)
        disks.lay_out(self._disk_path)
        for digest, slot in zip(setup.order.root.layers, setup.slots, strict=True):
            (target := self._layer_dir / digest).mkdir(parents=True)
            device = system.block_device(slot, setup.dax)
            linux.mount(device, str(target), "erofs", linux.MS_RDONLY | linux.MS_NODEV, "dax=always" * setup.dax)

    def _spare(self) -> Path:
        if not self._spare_path.exists():
            _mount(_SPARE_DISK, self._spare_path)
        return self._spare_path

    def leave_for_grader(self, lineage: Lineage) -> None:
        """Blocks."""
        (self._spare() / _GRADER).write_text(json.dumps([[copy.path, copy.above] for copy in lineage.frozen]))
        os.sync()

    def left_for_grader(self) -> Lineage:
        return Lineage(tuple(Frozen(*copy) for copy in json.loads((self._spare() / _GRADER).read_text())))

    async def new_frozen(self, size: int, above: int) -> Frozen:
        path = Path(tempfile.mkdtemp(dir=self._spare()))
        frozen = Frozen(f"{path}/upper", above)
        disks.lay_out(path)
        weakref.finalize(frozen, threading.Thread(target=shutil.rmtree, args=(path, True)).start)
        return frozen

    def _disk_stock(self, size: int) -> Stock[disks.Disk]:
        async def only_disk() -> disks.Disk:
            return disks.Disk(self._disk_path, size, os.statvfs(self._disk_path))

        return Stock(only_disk)

    def _restock(self, stock: Stock[disks.Disk]) -> None:
        pass

    async def _recycle(self, disk: disks.Disk) -> None:
        pass
