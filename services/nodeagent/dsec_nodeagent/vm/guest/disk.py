"""A guest that has booted from a user's disk: commands enter the namespaces of its own init."""

import os
import socket
from collections.abc import Sequence
from pathlib import Path

from dsec_common.settings import Settings
from dsec_nodeagent.container import cgroups, disks
from dsec_nodeagent.container.container import SHELLS, Blank, Container
from dsec_nodeagent.container.launcher import Launcher
from dsec_nodeagent.container.runtime import Frozen, Runtime
from dsec_nodeagent.vm.guest import native
from dsec_schemas.sandboxes import Spec


class _NativeLauncher(Launcher):
    module = native.__name__


class _WholeMachine(cgroups.Group):
    def reached_memory_limit(self) -> bool:
        return True


class DiskRuntime(Runtime):
    def __init__(self, settings: Settings, directory: Path) -> None:
        super().__init__(settings, 0, directory)
        self.launcher = _NativeLauncher(directory, "", (b"", b""))

    async def warm_up(self) -> None:
        self.launcher.open()

    async def create(
        self, sandbox_id: str, project: str, spec: Spec, layers: Sequence[str], cwd: str, frozen: Sequence[Frozen] = ()
    ) -> Container:
        group = _WholeMachine(self.tree, f"commands-{os.getpid()}")
        os.mkdir(group.unified)
        cgroups.write(f"{group.unified}/pids.max", spec.pids)
        blank = Blank(1, os.pidfd_open(1), os.open("/proc/1/ns/user", os.O_RDONLY), 0, socket.gethostname())
        found = [path for path in (*SHELLS, cwd) if os.path.lexists(f"/proc/1/root{path}")]
        return Container(self, blank, disks.Disk(Path("/proc/1/root"), spec.disk, os.statvfs("/")), group, found)

    async def destroy(self, container: Container) -> None:
        pass
