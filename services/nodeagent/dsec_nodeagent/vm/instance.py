"""One VM through its life: running, saved to the node's disk, or over."""

import asyncio
import contextlib
import os
import signal
import time
import weakref
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

from dsec_common.changes import Changes
from dsec_nodeagent.container.child import Ending
from dsec_nodeagent.vm import drives, dump
from dsec_nodeagent.vm.dump import Dump
from dsec_nodeagent.vm.hardware import DiskFile
from dsec_nodeagent.vm.link import Kind, Refresh
from dsec_nodeagent.vm.machine import Machine
from dsec_nodeagent.vm.origins import Saved
from dsec_nodeagent.vm.remote import Crashed, Remote
from dsec_schemas import wire
from dsec_schemas.errors import InfrastructureError, InvalidRequest, QuotaExceeded, SandboxLost

ENDING_TIME = 1.0
"""A QEMU that no longer answers may be ending, and how it ends says whose fault that is."""
_FAULTS = (signal.SIGABRT, signal.SIGSEGV, signal.SIGFPE, signal.SIGILL)


def fresh(*, renamed: bool) -> Refresh:
    hostname = f"dsec-{os.urandom(4).hex()}" if renamed else None
    return Refresh(time_ns=time.time_ns(), entropy=os.urandom(64).hex(), hostname=hostname)


class Instance:
    def __init__(
        self,
        machine: Machine,
        node_dir: Path,
        lose: Callable[[str], None],
        on_hello: Callable[[], None],
        origin: Saved | None,
    ) -> None:
        self._machine, self._node_dir, self._lose = machine, node_dir, lose
        self.remote = Remote(
            machine.port.fileno(),
            on_hello,
            self.crash,
            origin.position if origin else None,
            held=bool(origin and origin.moved),
        )
        self.has_agent = origin.has_agent if origin else False
        self.over: Exception | None = None
        """`Crashed` if that was the guest's doing, and `SandboxLost` if it was ours."""
        self.changes = Changes()
        self.on_event: Callable[[str, dict[str, Any]], None] = lambda *_: None
        self._switching = asyncio.Lock()
        self._state: Dump | None = None
        self._saved = contextlib.ExitStack()
        if origin and origin.moved:
            self._state = origin.dump.duplicate(self._saved)
        machine.on_end, machine.on_event = self._on_end, self._on_event

    @property
    def paused(self) -> bool:
        return self._state is not None

    def _on_event(self, name: str, data: dict[str, Any]) -> None:
        if name == "BLOCK_IO_ERROR" and data.get("nospace"):  # its own limit is another error
            self._be_lost("the node's disk is full")
        self.on_event(name, data)

    def _on_end(self, ending: Ending) -> None:
        if self._machine.shutdown:
            self.crash("its kernel has panicked, halted or been switched off")
        elif ending.signaled and ending.code - 128 in _FAULTS:
            self.crash("it did something that QEMU could not bear")
        else:
            self._be_lost(f"QEMU ended with code {ending.code}: {self._machine.console[-300:]}")

    def _be_lost(self, cause: str) -> None:
        if not self.over:
            self._end(SandboxLost(cause))
            self._lose(cause)

    def crash(self, cause: str) -> None:
        self._end(Crashed(cause))

    def _end(self, reason: Exception) -> None:
        if not self.over:
            self.over = reason
            self.remote.close(str(reason))
            self._machine.kill()
            self.changes.announce()

    def require_alive(self) -> None:
        if self.over:
            raise type(self.over)(*self.over.args)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Waits out a pause, and holds off the next."""
        while True:
            async with self._switching:
                self.require_alive()
                if self._state is None:
                    yield
                    return
            await self.changes.until(lambda: self._state is None or self.over, 3600)

    @contextlib.asynccontextmanager
    async def awake(self) -> AsyncIterator[None]:
        """For what only the guest can do: one that is paused runs for that long."""
        async with self._switching:
            if was_paused := self._state is not None:
                await self._restore()
            try:
                yield
            finally:
                if was_paused:
                    await self._put_away()

    async def pause(self) -> int:
        async with self._switching:
            return await self._put_away()

    async def _put_away(self) -> int:
        if self.over or self._state:
            return 0
        try:
            self._state = await self._save(self._saved)
        except InfrastructureError:
            self._saved.close()
            if self.over:
                return 0
            raise
        group = self._machine.jail.group
        before = group.memory()
        await self._machine.stop()
        try:
            await asyncio.to_thread(self._push_out, self._state.stream)
        except OSError as error:
            self._be_lost(f"it could not be written to the node's disk: {error}")
        return max(0, before - group.memory())

    def _push_out(self, state: int) -> None:
        for fd in (state, *(chain[-1].fd for chain in self._machine.files.disks)):
            os.fdatasync(fd)
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)

    async def resume(self) -> None:
        async with self._switching:
            await self._restore()

    async def _restore(self) -> None:
        if self._state is None or self.over:
            return
        try:
            await self._machine.start(dump=self._state)
        except InfrastructureError as error:
            self._be_lost(f"it could not be resumed: {error}")
            self.require_alive()
        self._state = None
        self._saved.close()
        self._wake()
        self.changes.announce()

    async def _save(self, closing: contextlib.ExitStack) -> Dump:
        """The guest stays stopped, and the link held, unless this fails."""
        machine, node_dir = self._machine, self._node_dir
        with contextlib.ExitStack() as passing:
            whole = drives.scratch(passing, node_dir)
            self.remote.hold(True)
            try:
                await machine.save(whole)
                return await asyncio.to_thread(dump.of_stream, closing, node_dir, whole, machine.template)
            except (InfrastructureError, OSError) as error:
                await self._go_on()
                raise InfrastructureError(f"cannot save the VM: {error}") from None

    async def _go_on(self) -> None:
        try:
            await self._machine.qmp.call("cont")
        except InfrastructureError as error:
            await asyncio.sleep(ENDING_TIME)
            self._be_lost(str(error))
            raise
        self._wake()

    def _wake(self) -> None:
        self.remote.hold(False)
        if self.has_agent:
            self.remote.tell(Kind.REFRESH, wire.encode(fresh(renamed=False)))

    async def copy_disk(self, closing: contextlib.ExitStack, number: int) -> list[DiskFile]:
        """Of a guest that is running, and that nothing else pauses meanwhile."""
        await self._machine.qmp.call("stop")
        self.remote.hold(True)
        try:
            chain = self._machine.files.disks[number]
            return await asyncio.to_thread(drives.frozen, closing, self._node_dir, chain)
        finally:
            await self._go_on()

    async def checkpoint(self) -> Saved:
        """The memory that the sandbox runs in becomes a file, and each disk a backing file, for forks to share."""
        machine, node_dir = self._machine, self._node_dir
        if max(map(len, machine.files.disks)) >= drives.MAX_DEPTH:
            raise QuotaExceeded(f"a VM's forks go at most {drives.MAX_DEPTH - 1} generations deep")
        with contextlib.ExitStack() as closing, contextlib.ExitStack() as passing:
            async with self._switching:
                state = self._state.duplicate(passing) if self._state else await self._save(passing)
                try:
                    position = self.remote.position(machine.undelivered())
                    chains = [await asyncio.to_thread(drives.frozen, closing, node_dir, c) for c in machine.files.disks]
                finally:
                    if not self._state:
                        await self._go_on()
            state = await asyncio.to_thread(dump.for_sharing, closing, node_dir, state, machine.shape.blocks)
            files = drives.with_disks(closing, machine.files, chains)
            saved = Saved(machine.shape, files, state, position, self.has_agent)
            weakref.finalize(saved, closing.pop_all().close)
        return saved

    @contextlib.asynccontextmanager
    async def standing_still(self) -> AsyncIterator[Callable[[], Saved]]:
        """Gives a function that returns the VM itself as saved, with no copy of its disks."""
        machine, remote = self._machine, self.remote
        with contextlib.ExitStack() as passing:
            async with self._switching:
                if self.over:
                    raise InvalidRequest(f"its guest is not running: {self.over}")
                state = self._state or await self._save(passing)

                def saved() -> Saved:
                    position = remote.position(machine.undelivered())._replace(underway=remote.underway())
                    return Saved(machine.shape, machine.files, state, position, self.has_agent)

                try:
                    remote.catch_up()
                    yield saved
                finally:
                    if not self._state and not self.over:
                        await self._go_on()

    async def destroy(self) -> None:
        self.crash("it has been stopped")
        self.remote.cable.plug(None)
        await self._machine.destroy()
        self._saved.close()
