"""A sandbox that is a VM: whose fault an end was, and pausing and forking it."""

import asyncio
import contextlib
import dataclasses
import os
import signal
import time
import weakref
from collections.abc import AsyncIterator, Callable
from typing import Any

from dsec_common import layer_health
from dsec_common.changes import Changes as Signal
from dsec_nodeagent.container.child import Ending
from dsec_nodeagent.keeper.backend import Host
from dsec_nodeagent.keeper.machine import KILLED
from dsec_nodeagent.keeper.operation import Operation
from dsec_nodeagent.vm import cable, drives, dump
from dsec_nodeagent.vm.display import Display
from dsec_nodeagent.vm.dump import Dump
from dsec_nodeagent.vm.hardware import DiskFile, layer_slot
from dsec_nodeagent.vm.link import Kind, NetworkSetup, Refresh, Setup
from dsec_nodeagent.vm.machine import Machine
from dsec_nodeagent.vm.origins import ForGrader, Saved
from dsec_nodeagent.vm.remote import Crashed, Errand, Remote, Silent
from dsec_schemas import wire
from dsec_schemas.errors import Error, InfrastructureError, InvalidRequest, QuotaExceeded, SandboxLost
from dsec_schemas.events import Assigned
from dsec_schemas.operations import Checkpoint, Exit, Screen, Sieve, Sieved

_FAULTS = (signal.SIGABRT, signal.SIGSEGV, signal.SIGFPE, signal.SIGILL)
STARVED = 80
"""The share of the time, in percent, for which a silent guest must have waited for a CPU to be excused."""


def _fresh(*, renamed: bool) -> Refresh:
    hostname = f"dsec-{os.urandom(4).hex()}" if renamed else None
    return Refresh(time_ns=time.time_ns(), entropy=os.urandom(64).hex(), hostname=hostname)


class VmRunner:
    """For a guest that runs an image. `own_disk.DiskRunner` has what differs for a user's disk."""

    def __init__(
        self, host: Host, machine: Machine, order: Assigned, lose: Callable[[str], None], origin: Saved | None
    ) -> None:
        self._host, self._machine, self._order, self._lose = host, machine, order, lose
        self._remote = Remote(machine.port.fileno(), self._on_hello, self._crash, origin.position if origin else None)
        self._display = Display(machine, self._running) if machine.shape.display else None
        self._has_agent = origin.has_agent if origin else False
        self._has_baseline, self._has_console = origin is not None, False
        self._switching, self._changes = asyncio.Lock(), Signal()
        self._state: Dump | None = None
        """What it is saved as, while it is paused."""
        self._saved = contextlib.ExitStack()
        self._over: Exception | None = None
        machine.on_end, machine.on_event = self._on_end, self._on_event

    def _on_hello(self) -> None:
        pass

    async def set_up(self) -> None:
        """Give the agent its sandbox."""
        files, spec = self._machine.files, self._order.spec
        if spec.origin and not spec.origin.grader:  # a fork whose own disk has rebooted
            spec = spec.model_copy(update={"origin": None})
        setup = Setup(
            order=self._order.model_copy(update={"ids": [], "spec": spec}),
            fresh=_fresh(renamed=True),
            slots=[layer_slot(index) for index in range(len(files.layers))],
            dax=files.dax,
        )
        await self._remote.ask(Kind.SETUP, wire.encode(setup))
        self._has_agent = True

    async def leave_parent(self) -> None:
        if self._has_agent:
            await self._remote.ask(Kind.REFRESH, wire.encode(_fresh(renamed=True)))

    def _on_event(self, name: str, data: dict[str, Any]) -> None:
        if name == "BLOCK_IO_ERROR" and data.get("nospace") and not self._over:  # its own limit is another error
            self._be_lost("the node's disk is full")

    def _on_end(self, ending: Ending) -> None:
        if self._machine.shutdown:
            self._crash("its kernel has panicked, halted or been switched off")
        elif ending.signaled and ending.code - 128 in _FAULTS:
            self._crash("it did something that QEMU could not bear")
        elif not self._over:
            self._be_lost(f"QEMU ended with code {ending.code}: {self._machine.console[-300:]}")

    def _be_lost(self, cause: str) -> None:
        self._end(SandboxLost(cause))
        self._lose(cause)

    def _crash(self, cause: str) -> None:
        self._end(Crashed(cause))

    def _end(self, reason: Exception) -> None:
        if not self._over:
            self._over = reason
            self._remote.close(str(reason))
            self._machine.kill()
            self._changes.announce()

    def _require_alive(self) -> None:
        if self._over:
            raise type(self._over)(*self._over.args)

    async def run(self, op: Operation) -> Exit:
        began = time.time()
        try:
            self._require_alive()
            end = await self._carry_out(op)
        except (Crashed, Error) as failure:
            self._check_layers(began, isinstance(failure, Silent))
            if isinstance(failure, Silent):
                if self._machine.jail.group.pressure("cpu") > STARVED:
                    raise InfrastructureError("the node was too busy to run the guest") from None
                self._crash(str(failure))
            if isinstance(self._over, Error):
                raise self._over from None
            if isinstance(failure, Error) and not (self._over and isinstance(failure, InfrastructureError)):
                raise
            message = f"the guest has crashed: {self._over or failure}"
            if not op.command:
                raise InvalidRequest(f"{op.action.kind}: {message}") from None
            op.print(1, f"dsec: {message}\n".encode(errors="replace"))
            return Exit(status="crashed", code=KILLED, duration=time.monotonic() - op.received)
        self._check_layers(began, end.status == "timeout")
        return end

    def _check_layers(self, since: float, timed_out: bool) -> None:
        if problem := layer_health.problem(self._host.settings.node_dir, self._order.root.layers, since, timed_out):
            raise InfrastructureError(problem)

    async def _carry_out(self, op: Operation) -> Exit:
        action = op.action
        if isinstance(action, Screen) and self._display:
            await self._show_console()
            await self._display.run(op, action)
        elif isinstance(action, Sieve):
            await self._sieve(op, action)
        elif isinstance(action, Checkpoint):
            if action.kind == "baseline" or not self._has_baseline:
                await self._mark_baseline()
            if action.kind == "fork":
                self._host.offer(op, await self._checkpoint())
        else:
            return await self._remote.run(op)
        return op.done()

    async def _show_console(self) -> None:
        if not self._has_console:
            self._has_console = True
            await self._remote.ask(Kind.CONSOLE)

    async def _mark_baseline(self) -> None:
        async with self._awake():
            await self._remote.run(Errand(Checkpoint(kind="baseline")))
            self._has_baseline = True

    async def _sieve(self, op: Operation, action: Sieve) -> None:
        """The guest leaves a grader's files on its second disk, and a new guest gets that disk as it is then."""
        if action.share_network:
            raise InvalidRequest('a VM\'s network cannot be joined, so it has no mode="live"')
        with contextlib.ExitStack() as closing:
            async with self._awake():
                await self._remote.run(errand := Errand(action))
                sieved = errand.answer(Sieved)
                files = ForGrader(await self._copy_disk(closing, 1))
            weakref.finalize(files, closing.pop_all().close)
        op.violations += [("dropped", f"{path}: {reason}") for path, reason in sieved.steering.items()]
        sieved.checkpoint = self._host.hold(op, files)
        op.print(0, sieved.model_dump_json().encode())

    async def _copy_disk(self, closing: contextlib.ExitStack, number: int) -> list[DiskFile]:
        """Of a guest that is running, and that nothing else pauses meanwhile."""
        await self._machine.qmp.call("stop")
        self._remote.hold(True)
        try:
            chain = self._machine.files.disks[number]
            return await asyncio.to_thread(drives.frozen, closing, self._host.settings.node_dir, chain)
        finally:
            await self._go_on()

    @contextlib.asynccontextmanager
    async def _awake(self) -> AsyncIterator[None]:
        """For what only the guest can do: one that is paused runs for that long."""
        async with self._switching:
            if was_paused := self._state is not None:
                await self._restore()
            try:
                yield
            finally:
                if was_paused:
                    await self._put_away()

    @contextlib.asynccontextmanager
    async def _running(self) -> AsyncIterator[None]:
        while True:
            async with self._switching:
                self._require_alive()
                if self._state is None:
                    yield
                    return
            await self._changes.until(lambda: self._state is None or self._over, 3600)

    async def _save(self, closing: contextlib.ExitStack) -> Dump:
        """The guest stays stopped, and the link held, unless this fails."""
        machine, node_dir = self._machine, self._host.settings.node_dir
        with contextlib.ExitStack() as passing:
            whole = drives.scratch(passing, node_dir)
            self._remote.hold(True)
            try:
                await machine.save(whole)
                return await asyncio.to_thread(dump.of_stream, closing, node_dir, whole, machine.template)
            except (InfrastructureError, OSError) as error:
                await self._go_on()
                raise InfrastructureError(f"cannot save the VM: {error}") from None

    async def _checkpoint(self) -> Saved:
        """The memory that the sandbox runs in becomes a file, and each disk a backing file, for forks to share."""
        machine, node_dir = self._machine, self._host.settings.node_dir
        if max(map(len, machine.files.disks)) >= drives.MAX_DEPTH:
            raise QuotaExceeded(f"a VM's forks go at most {drives.MAX_DEPTH - 1} generations deep")
        with contextlib.ExitStack() as closing, contextlib.ExitStack() as passing:
            async with self._switching:
                state = self._state.duplicate(passing) if self._state else await self._save(passing)
                try:
                    position = self._remote.position(machine.undelivered())
                    chains = [await asyncio.to_thread(drives.frozen, closing, node_dir, c) for c in machine.files.disks]
                finally:
                    if not self._state:
                        await self._go_on()
            state = await asyncio.to_thread(dump.for_sharing, closing, node_dir, state, machine.shape.blocks)
            layers = [drives.owned(closing, os.dup(fd)) for fd in machine.files.layers]
            files = dataclasses.replace(machine.files, disks=chains, layers=layers)
            saved = Saved(machine.shape, files, state, position, self._has_agent)
            weakref.finalize(saved, closing.pop_all().close)
        return saved

    async def _go_on(self) -> None:
        await self._machine.qmp.call("cont")
        self._wake()

    def _wake(self) -> None:
        self._remote.hold(False)
        if self._has_agent:
            self._remote.tell(Kind.REFRESH, wire.encode(_fresh(renamed=False)))

    def open_network(self) -> int:
        """What the router is to read and write in place of a TUN device."""
        ours, theirs = cable.socket_pair()
        self._remote.cable.plug(ours)
        return theirs

    def set_network_env(self, env: dict[str, str]) -> None:
        self._remote.tell(Kind.NETWORK, wire.encode(NetworkSetup(env=env)))

    async def close_shell(self, name: str) -> None:
        if self._has_agent:
            with contextlib.suppress(Crashed):
                await self._remote.ask(Kind.CLOSE_SHELL, name.encode())

    async def pause(self) -> int:
        async with self._switching:
            return await self._put_away()

    async def _put_away(self) -> int:
        if self._over:
            return 0
        try:
            self._state = await self._save(self._saved)
        except InfrastructureError:
            self._saved.close()
            if self._over:
                return 0
            raise
        group = self._machine.jail.group
        before = group.memory()
        await self._machine.stop()
        await asyncio.to_thread(self._push_out, self._state.stream)
        return max(0, before - group.memory())

    def _push_out(self, state: int) -> None:
        for fd in (state, *(chain[-1].fd for chain in self._machine.files.disks)):
            os.fdatasync(fd)
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)

    async def resume(self) -> None:
        async with self._switching:
            await self._restore()

    async def _restore(self) -> None:
        if self._state is None or self._over:
            return
        try:
            await self._machine.start(dump=self._state)
        except InfrastructureError as error:
            self._be_lost(f"it could not be resumed: {error}")
            self._require_alive()
        self._state = None
        self._saved.close()
        self._wake()
        self._changes.announce()

    def kill(self) -> None:
        self._end(Crashed("it has been stopped"))

    async def destroy(self) -> None:
        self.kill()
        self._remote.cable.plug(None)
        await self._machine.destroy()
        self._saved.close()
