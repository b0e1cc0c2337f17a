"""A VM that boots a user's disk. It may have no agent, and it may reboot."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable
from typing import Any

from dsec_common.service import background
from dsec_nodeagent.keeper import pipes
from dsec_nodeagent.keeper.backend import Host
from dsec_nodeagent.keeper.operation import Operation
from dsec_nodeagent.keeper.states import ABANDONED
from dsec_nodeagent.vm import drives
from dsec_nodeagent.vm.link import Kind
from dsec_nodeagent.vm.machine import Machine
from dsec_nodeagent.vm.origins import Saved
from dsec_nodeagent.vm.remote import Crashed
from dsec_nodeagent.vm.runner import VmRunner
from dsec_schemas.errors import Error, InvalidRequest, NotFound
from dsec_schemas.events import Assigned
from dsec_schemas.operations import Changes, Checkpoint, Exit, Screen


class DiskRunner(VmRunner):
    def __init__(
        self,
        host: Host,
        machine: Machine,
        order: Assigned,
        lose: Callable[[str], None],
        origin: Saved | None,
        agent_timeout: float,
    ) -> None:
        super().__init__(host, machine, order, lose, origin)
        self._has_baseline = self._has_console = True
        self._had_agent = self._vm.has_agent
        self._greeting: asyncio.Task[None] | None = None
        self._refusal: Error | None = None
        self._agent_timeout = agent_timeout
        self._vm.on_event = self._on_event

    def _on_hello(self) -> None:
        if not self._vm.has_agent and (not self._greeting or self._greeting.done()):
            self._greeting = background(self._greet())

    async def _greet(self) -> None:
        try:
            await self.set_up()
            self._had_agent, self._refusal = True, None
        except Crashed:
            pass
        except Error as error:
            self._refusal = InvalidRequest(f"the guest's agent cannot start: {str(error)[:1000]}")
        self._vm.changes.announce()

    def _on_event(self, name: str, data: dict[str, Any]) -> None:
        if name == "GUEST_PANICKED":
            self._vm.crash("its kernel has panicked")
        elif (name == "RESET" or (name == "VSERPORT_CHANGE" and not data.get("open"))) and not self._vm.over:
            self._vm.has_agent = False
            self._remote.reset("it has rebooted, or its agent has ended")
            self._machine.discard_unread()

    async def _carry_out(self, op: Operation) -> Exit:
        action = op.action
        if action.kind in ("baseline", "sieve") or (isinstance(action, Changes) and action != Changes(kind="pack")):
            raise InvalidRequest("a VM's own disk is kept as blocks: it has no diff, baseline, exclude or sealed grade")
        if isinstance(action, Changes):
            await self._pack(op)
            return op.done()
        if not isinstance(action, Screen | Checkpoint):
            await self._await_agent(op)
        return await super()._carry_out(op)

    def open_network(self) -> int:
        raise InvalidRequest("a VM that boots its own disk has no network, so it takes no rules")

    async def _await_agent(self, op: Operation) -> None:
        op.on_cancel, waited = self._vm.changes.announce, 0
        while not await self._vm.changes.until(
            lambda: self._vm.has_agent or self._refusal or self._vm.over or op.cancelled, 1
        ):
            if (waited := waited + (not self._vm.paused)) >= self._agent_timeout:
                if self._had_agent:
                    raise Crashed(f"its agent has not come back in {waited} s")
                hint = f"see docs/vms.md. Its serial console ends: {self._machine.console[-600:]!r}"
                raise InvalidRequest(f"no agent has started in the guest in {waited} s; {hint}")
        self._vm.require_alive()
        if not self._vm.has_agent:
            raise self._refusal or NotFound(f"operation {op.id} was cancelled")

    async def _pack(self, op: Operation) -> None:
        """The disk as a power cut would leave it, after an agent has written out the guest's cache."""
        if self._vm.has_agent:
            await self._remote.ask(Kind.SYNC)
        machine = self._machine
        with contextlib.ExitStack() as closing:
            async with self._vm.running():
                chain = await self._vm.copy_disk(closing, 0)
            reader, writer = os.pipe()
            op.attach(0, source := pipes.Source(reader))
            closing.callback(source.close)
            op.started, op.on_cancel = True, source.close
            packing = asyncio.ensure_future(asyncio.to_thread(drives.pack, chain, machine.files.image_depth, writer))
            while not (await asyncio.wait([packing], timeout=1))[0]:
                if op.cancelled or time.monotonic() - op.touched > ABANDONED:
                    source.close()
            packing.result()
            source.drain()
