"""The container backend."""

import asyncio
import contextlib
import os
from collections.abc import Callable

from dsec_nodeagent.container import disks
from dsec_nodeagent.keeper import process, states
from dsec_nodeagent.keeper.backend import Host
from dsec_nodeagent.keeper.machine import NO_ROOM, Machine, working_directory
from dsec_nodeagent.keeper.operation import Operation
from dsec_nodeagent.keeper.shell import Shell
from dsec_schemas.errors import FileNotFound, InvalidRequest, NotFound, QuotaExceeded, SandboxLost, Wrecked
from dsec_schemas.events import Assigned
from dsec_schemas.operations import Call, Changes, Checkpoint, Command, Exit, FileCall, Screen, Sieve, Start

MAX_SHELLS = 64


class ContainerRunner:
    def __init__(self, host: Host, machine: Machine, lineage: states.Lineage) -> None:
        self._host, self._lineage = host, lineage
        self.machine, self._container = machine, machine.container
        self._looking_back = asyncio.Lock()
        self._shells: dict[str, Shell] = {}

    @property
    def lineage(self) -> states.Lineage:
        return self._lineage

    @property
    def shells(self) -> list[str]:
        return list(self._shells)

    async def prepare(self) -> None:
        """Check the user, make the working directory, and set the guards."""
        machine = self.machine
        if machine.user or f"{machine.cwd}/." not in self._container.found:
            op = Operation(Start(op="prepare-0", action=FileCall(kind="stat", path="/")), b"")
            await process.run_call(machine, op, {"kind": "prepare", "path": "", "mode": None})
        if machine.spec.protect:
            await self._container.protect(machine.spec.protect)
        if other := self._lineage.network_of:
            if other not in self._host.runtime.containers.values():
                raise NotFound("the sandbox ended before its grader started")
            self._container.network = os.open(f"/proc/{other.blank.pid}/ns/net", os.O_RDONLY)

    async def run(self, op: Operation) -> Exit:
        if isinstance(op.action, Screen | Call):
            needed = "vm" if isinstance(op.action, Screen) else "fncall"
            raise InvalidRequest(f'{op.action.kind} needs a sandbox with backend="{needed}"')
        if isinstance(op.action, Changes | Checkpoint | Sieve):
            async with self._looking_back:  # each may change the lineage, or reads it as it is
                await self._look_back(op, op.action)
            return op.done()
        try:
            if not op.command:
                return await process.run_call(self.machine, op, op.action.model_dump())
            if (end := await self._command(op, op.command)).code:
                self._note_limits(op)
            return end
        finally:
            await self._require_whole_disk()

    async def _require_whole_disk(self) -> None:
        """A write succeeds in memory, and may only later find the host's disk full."""
        disk = self._container.disk
        if disks.complaints(disk) != disk.complaints:
            await asyncio.to_thread(disks.lost_writes, disk)
        if disk.damaged:
            raise SandboxLost("the sandbox has lost some of its files: the node's own disk was full, or failed")

    def _note_limits(self, op: Operation) -> None:
        """Those that make a system call fail, and so do not show in a command's status."""
        spec, room = self.machine.spec, os.statvfs(self._container.disk.path)
        with contextlib.suppress(FileNotFoundError):  # a guest's kernel may limit no processes
            if self._container.group.refused_forks():
                op.violations.append(("limit", f"it reached its limit of {spec.pids:,} processes"))
        if room.f_bavail * room.f_frsize < NO_ROOM or not room.f_favail:
            op.violations.append(("limit", f"it filled its disk of {spec.disk:,} bytes"))

    async def _command(self, op: Operation, command: Command) -> Exit:
        if not (name := command.shell):
            return await process.run_command(self.machine, op, command)
        if name not in self._shells:
            if len(self._shells) >= MAX_SHELLS:
                raise QuotaExceeded(f"the sandbox already has {MAX_SHELLS} shells; close one")
            self._shells[name] = Shell(self.machine)
        return await self._shells[name].run(op, command)

    async def _look_back(self, op: Operation, action: Changes | Checkpoint | Sieve) -> None:
        if isinstance(action, Changes):
            await states.compare(self._host.runtime, self.machine, self._lineage, op, action)
            return
        if isinstance(action, Sieve):
            grader, sieved = await states.sieve(self._host.runtime, self.machine, self._lineage, op, action)
            op.violations += [("dropped", f"{path}: {reason}") for path, reason in sieved.steering.items()]
            sieved.checkpoint = self._host.hold(op, grader)
            op.print(0, sieved.model_dump_json().encode())
            return
        shells = {shell.pid for shell in self._shells.values() if shell.pid}
        self._lineage, child = await states.checkpoint(self._host.runtime, self.machine, self._lineage, action, shells)
        if action.kind == "fork":
            self._host.offer(op, child)

    async def close_shell(self, name: str) -> None:
        if shell := self._shells.pop(name, None):
            await shell.close()

    async def pause(self) -> int:
        return await self._container.pause()

    async def resume(self) -> None:
        self._container.resume()

    def kill(self) -> None:
        asyncio.get_running_loop().remove_reader(self._container.blank.pidfd)
        self._container.group.kill()

    async def destroy(self) -> None:
        for name in list(self._shells):
            await self.close_shell(name)
        self.machine.close()
        await self._container.destroy()
        self._lineage = states.Lineage()


class Containers:
    def __init__(self, host: Host) -> None:
        self._host = host

    async def create(self, sandbox_id: str, order: Assigned, lose: Callable[[str], None]) -> ContainerRunner:
        spec, root = order.spec, order.root
        lineage: states.Lineage = self._host.origin(order) or states.Lineage()
        cwd = working_directory(spec, root)
        container = await self._host.runtime.create(sandbox_id, order.project, spec, root.layers, cwd, lineage.frozen)
        runner = ContainerRunner(self._host, Machine(container, spec, root, self._host.settings.node_dir), lineage)
        try:
            await runner.prepare()
        except BaseException as error:
            await runner.destroy()
            if spec.origin and isinstance(error, InvalidRequest | FileNotFound):  # its parent started well enough
                raise Wrecked(str(error)) from None
            raise
        asyncio.get_running_loop().add_reader(container.blank.pidfd, lose, "its init process was killed from the host")
        container.expect_command()
        await asyncio.sleep(0)  # the first command waits for that fork, so it goes before the rest of the start
        return runner
