"""The node agent's keepers: starting them, finding them again after a restart, and clearing up after one."""

import asyncio
import fcntl
import os
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

from dsec_common import linux
from dsec_common.settings import Settings
from dsec_nodeagent.container.cgroups import Tree
from dsec_nodeagent.container.child import exited
from dsec_schemas.errors import InfrastructureError


@dataclass(eq=False)
class Keeper:
    id: int
    pidfd: int
    process: subprocess.Popen[bytes] | None = None
    sandboxes: set[str] = field(default_factory=set)


class Keepers:
    """Each has a directory, named by its id, with a file that holds its pid and that it keeps locked."""

    def __init__(self, settings: Settings, tree: Tree) -> None:
        self._root = settings.node_dir / "keepers"
        self._root.mkdir(parents=True, exist_ok=True)
        self._tree = tree
        self.alive: set[int] = set()
        """Those that are still starting too."""

    async def find(self) -> list[Keeper]:
        found = []
        for directory in self._root.iterdir():
            if (pidfd := _pin(directory / "pid")) is None:
                await self.clear(int(directory.name))
            else:
                found.append(Keeper(int(directory.name), pidfd))
                self.alive.add(found[-1].id)
        return found

    async def start(self) -> Keeper:
        directory = self._root / str(time.time_ns())
        directory.mkdir()
        self.alive.add(int(directory.name))
        linux.mount("keeper", str(directory), "tmpfs", options="mode=700")  # one unmount then takes all its disks
        reader, writer = os.pipe()
        with open(directory / "pid", "w") as lock, open(reader, "rb", buffering=0) as ready:
            fcntl.flock(lock, fcntl.LOCK_EX)
            process = subprocess.Popen(
                [sys.executable, "-m", "dsec_nodeagent.keeper", str(directory)],
                stdin=lock,
                env=os.environ | {"DSEC_READY_FD": str(writer)},
                pass_fds=[writer],
                start_new_session=True,
            )
            os.close(writer)
            print(process.pid, file=lock, flush=True)
            keeper = Keeper(int(directory.name), os.pidfd_open(process.pid), process)
            if await asyncio.to_thread(ready.read, 1):
                return keeper
        await self.wait(keeper)
        await self.clear(keeper.id)
        raise InfrastructureError("a keeper did not start; the node agent's log has the cause")

    async def wait(self, keeper: Keeper) -> None:
        await exited(keeper.pidfd)
        os.close(keeper.pidfd)
        self.alive.discard(keeper.id)
        if keeper.process:
            keeper.process.wait()

    async def clear(self, keeper_id: int) -> None:
        for group in self._tree.sandboxes(keeper_id):
            while not group.remove():
                group.kill()
                await asyncio.sleep(0.01)
        self._tree.prune(keeper_id)
        directory = self._root / str(keeper_id)
        if directory.is_mount():
            await asyncio.to_thread(linux.umount, str(directory), linux.MNT_DETACH)
        directory.rmdir()


def _pin(path: Path) -> int | None:
    """A pidfd, if the keeper lives. Its lock is tested second, so the pid cannot have been reused."""
    try:
        pidfd = os.pidfd_open(int(path.read_text()))
    except (OSError, ValueError):
        return None
    with open(path) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return pidfd
    os.close(pidfd)
    return None
