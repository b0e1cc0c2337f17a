"""A sandbox that is a VM: where each operation is carried out, and whose fault its end was."""

import contextlib
import dataclasses
import time
import weakref
from collections.abc import AsyncIterator, Callable

from dsec_common import layer_health
from dsec_nodeagent.keeper.backend import Host
from dsec_nodeagent.keeper.machine import KILLED
from dsec_nodeagent.keeper.operation import Operation
from dsec_nodeagent.vm import cable
from dsec_nodeagent.vm.display import Display
from dsec_nodeagent.vm.hardware import layer_slot
from dsec_nodeagent.vm.instance import Instance, fresh
from dsec_nodeagent.vm.link import Kind, NetworkSetup, Setup
from dsec_nodeagent.vm.machine import Machine
from dsec_nodeagent.vm.origins import ForGrader, Saved
from dsec_nodeagent.vm.remote import Crashed, Errand, Silent
from dsec_schemas import wire
from dsec_schemas.errors import Error, InfrastructureError, InvalidRequest, Wrecked
from dsec_schemas.events import Assigned
from dsec_schemas.operations import Checkpoint, Exit, Screen, Sieve, Sieved

STARVED = 80
"""The share of the time, in percent, for which a silent guest must have waited for a CPU to be excused."""


class VmRunner:
    """For a guest that runs an image. `own_disk.DiskRunner` has what differs for a user's disk."""

    def __init__(
        self, host: Host, machine: Machine, order: Assigned, lose: Callable[[str], None], origin: Saved | None
    ) -> None:
        self._host, self._order = host, order
        self._vm = vm = Instance(machine, host.settings.node_dir, lose, self._on_hello, origin)
        self._machine, self._remote = machine, vm.remote
        self._display = Display(machine, vm.running) if machine.shape.display else None
        self._has_baseline = bool(origin and origin.has_baseline)
        self._has_console = bool(origin and origin.has_console)

    def _on_hello(self) -> None:
        pass

    async def set_up(self) -> None:
        """Give the agent its sandbox."""
        files, spec = self._machine.files, self._order.spec
        if spec.origin and not spec.origin.grader:  # a fork whose own disk has rebooted
            spec = spec.model_copy(update={"origin": None})
        setup = Setup(
            order=self._order.model_copy(update={"ids": [], "spec": spec}),
            fresh=fresh(renamed=True),
            slots=[layer_slot(index) for index in range(len(files.layers))],
            dax=files.dax,
        )
        await self._remote.ask(Kind.SETUP, wire.encode(setup))
        self._vm.has_agent = True

    async def leave_parent(self) -> None:
        if self._vm.has_agent:
            await self._remote.ask(Kind.REFRESH, wire.encode(fresh(renamed=True)))

    def can_go_on_elsewhere(self, op: Operation) -> bool:
        return self._remote.can_go_on_elsewhere(op)

    @contextlib.asynccontextmanager
    async def standing_still(self) -> AsyncIterator[Callable[[], Saved]]:
        async with self._vm.standing_still() as saved:
            yield lambda: dataclasses.replace(saved(), has_baseline=self._has_baseline, has_console=self._has_console)

    async def run(self, op: Operation) -> Exit:
        began = time.time()
        try:
            self._vm.require_alive()
            end = await self._carry_out(op)
        except (Crashed, Error) as failure:
            self._check_layers(began, isinstance(failure, Silent))
            if isinstance(failure, Silent):
                if self._machine.jail.group.pressure("cpu") > STARVED:
                    raise InfrastructureError("the node was too busy to run the guest") from None
                self._vm.crash(str(failure))
            if isinstance(self._vm.over, Error):
                raise self._vm.over from None
            if isinstance(failure, Error) and not (self._vm.over and isinstance(failure, InfrastructureError)):
                raise
            message = f"the guest has crashed: {self._vm.over or failure}"
            if not op.command:
                raise Wrecked(f"{op.action.kind}: {message}") from None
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
                self._host.offer(op, await self._vm.checkpoint())
        else:
            return await self._remote.run(op)
        return op.done()

    async def _show_console(self) -> None:
        if not self._has_console:
            self._has_console = True
            await self._remote.ask(Kind.CONSOLE)

    async def _mark_baseline(self) -> None:
        async with self._vm.awake():
            await self._remote.run(Errand(Checkpoint(kind="baseline")))
            self._has_baseline = True

    async def _sieve(self, op: Operation, action: Sieve) -> None:
        """The guest leaves a grader's files on its second disk, and a new guest gets that disk as it is then."""
        if action.share_network:
            raise InvalidRequest('a VM\'s network cannot be joined, so it has no mode="live"')
        with contextlib.ExitStack() as closing:
            async with self._vm.awake():
                await self._remote.run(errand := Errand(action))
                sieved = errand.answer(Sieved)
                files = ForGrader(await self._vm.copy_disk(closing, 1))
            weakref.finalize(files, closing.pop_all().close)
        op.violations += [("dropped", f"{path}: {reason}") for path, reason in sieved.steering.items()]
        sieved.checkpoint = self._host.hold(op, files)
        op.print(0, sieved.model_dump_json().encode())

    def open_network(self) -> int:
        """What the router is to read and write in place of a TUN device."""
        ours, theirs = cable.socket_pair()
        self._remote.cable.plug(ours)
        return theirs

    def set_network_env(self, env: dict[str, str]) -> None:
        self._remote.tell(Kind.NETWORK, wire.encode(NetworkSetup(env=env)))

    async def close_shell(self, name: str) -> None:
        if self._vm.has_agent:
            with contextlib.suppress(Crashed):
                await self._remote.ask(Kind.CLOSE_SHELL, name.encode())

    def kill(self) -> None:
        self._vm.crash("it has been stopped")

    async def pause(self) -> int:
        return await self._vm.pause()

    async def resume(self) -> None:
        await self._vm.resume()

    async def destroy(self) -> None:
        await self._vm.destroy()
