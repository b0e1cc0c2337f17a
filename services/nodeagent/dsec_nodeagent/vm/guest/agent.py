"""The agent's loop. It ends only by failing, and a guest that has booted from the payload ends with it."""

import asyncio
import contextlib
import gc
import os
import resource
import sys
import traceback
from collections.abc import Awaitable
from pathlib import Path

from nats.aio.client import Client

from dsec_common.service import background
from dsec_common.settings import Settings
from dsec_nodeagent.keeper.backend import Host
from dsec_nodeagent.keeper.containers import ContainerRunner, Containers
from dsec_nodeagent.keeper.process import shell_of
from dsec_nodeagent.keeper.states import Lineage
from dsec_nodeagent.vm.cable import Cable
from dsec_nodeagent.vm.guest import system
from dsec_nodeagent.vm.guest.carried import Carried
from dsec_nodeagent.vm.guest.disk import DiskRuntime
from dsec_nodeagent.vm.guest.image import ImageRuntime
from dsec_nodeagent.vm.link import COUNT, Kind, Link, NetworkSetup, Refresh, Setup
from dsec_schemas import wire
from dsec_schemas.errors import Error, InfrastructureError
from dsec_schemas.operations import Command, Control, Exit, FileCall, Sieve, Start

_NO_LIMIT = 1 << 50


class Agent:
    _runner: ContainerRunner

    def __init__(self, host: Host) -> None:
        self._host = host
        self._operations: dict[int, Carried] = {}
        self._console: asyncio.Task[None] | None = None
        self._for_grader: Lineage | None = None
        self._link = Link(system.open_port(), self._receive, _give_up)
        self._cable = Cable(self._link)
        self._link.send(Kind.HELLO)

    def _receive(self, kind: int, number: int, data: bytes) -> None:
        match kind:
            case Kind.START:
                op = self._operations[number] = Carried(self._link, number, *wire.decode_with_data(Start, data))
                background(self._answer(number, self._run(op)))
            case Kind.SETUP | Kind.REFRESH | Kind.CLOSE_SHELL | Kind.CONSOLE | Kind.SYNC:
                background(self._answer(number, self._serve(kind, data)))
            case Kind.NETWORK:  # at once, for the command that follows it
                if self._cable.fd is None and isinstance(self._host.runtime, ImageRuntime):
                    self._cable.plug(self._host.runtime.open_network())
                self._runner.machine.container.network_env = wire.decode(NetworkSetup, data).env
            case Kind.PACKET:
                self._cable.deliver(data)
            case Kind.PING:
                self._link.send(Kind.PING)
            case _ if number in self._operations:
                _steer(self._operations[number], kind, data)

    async def _run(self, op: Carried) -> Exit:
        if not isinstance(op.action, Sieve) or not isinstance(self._host.runtime, ImageRuntime):
            return await self._runner.run(op)
        self._for_grader = None  # the host has copied the last one's files by now
        end = await self._runner.run(op)
        assert isinstance(op.holds, Lineage)
        self._for_grader, op.holds = op.holds, None
        await asyncio.to_thread(self._host.runtime.leave_for_grader, self._for_grader)
        return end

    async def _answer(self, number: int, work: Awaitable[wire.Model | None]) -> None:
        try:
            answer = wire.encode(await work or wire.Empty())
        except Error as error:
            answer = wire.encode_error(error)
        except Exception as error:
            traceback.print_exc()
            answer = wire.encode_error(InfrastructureError(f"the guest's agent failed: {error!r}"))
        self._link.send(Kind.END, number, answer)
        if op := self._operations.pop(number, None):
            op.input.close()

    async def _serve(self, kind: int, data: bytes) -> None:
        match kind:
            case Kind.SETUP:
                setup = wire.decode(Setup, data)
                self._refresh(setup.fresh)
                if isinstance(self._host.runtime, ImageRuntime):
                    self._host.runtime.plug(setup)
                    if origin := setup.order.spec.origin:
                        self._host.checkpoints[origin.sandbox, origin.checkpoint] = self._for_grader = (
                            self._host.runtime.left_for_grader()
                        )
                self._runner = await Containers(self._host).create("sandbox", setup.order, _give_up)
            case Kind.REFRESH:
                self._refresh(wire.decode(Refresh, data))
            case Kind.CLOSE_SHELL:
                await self._runner.close_shell(data.decode())
            case Kind.CONSOLE:
                self._console = self._console or background(self._keep_console())
            case Kind.SYNC:
                await asyncio.to_thread(os.sync)

    def _refresh(self, fresh: Refresh) -> None:
        system.refresh(fresh)
        if fresh.hostname:
            for op in self._operations.values():
                op.orphan()
            if self._cable.fd is not None:  # a fork gets its own, if it has rules
                self._cable.plug(None)
                self._runner.machine.container.network_env = {}
            if isinstance(self._host.runtime, ImageRuntime):
                self._host.runtime.rename(fresh.hostname)

    async def _keep_console(self) -> None:
        """A shell of the sandbox on the screen, and a new one whenever it ends."""
        machine = self._runner.machine
        while True:
            request = machine.request(Command(command="", pty=(25, 80), env={"TERM": "linux"}), [shell_of(machine)])
            with open(os.open("/dev/tty1", os.O_RDWR | os.O_NOCTTY), "wb") as terminal:
                os.fchown(terminal.fileno(), machine.container.blank.first_id, -1)
                child = await machine.container.start(request, [terminal.fileno()] * 3)
            await child.ended
            await asyncio.sleep(1)


def _steer(op: Carried, kind: int, data: bytes) -> None:
    match kind:
        case Kind.INPUT | Kind.INPUT_END:
            op.take_input(data, kind == Kind.INPUT_END)
        case Kind.CREDIT:
            op.allow(*COUNT.unpack(data))
        case Kind.CONTROL:
            op.control(wire.decode(Control, data))
        case Kind.CANCEL:
            op.cancel()


def _give_up(cause: str) -> None:
    print(f"dsec agent: {cause}", file=sys.stderr, flush=True)
    os._exit(1)


async def serve(*, own_disk: bool) -> None:
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (65536, 65536))
    unified = {"unified": Path("/sys/fs/cgroup")}
    settings = Settings(home=Path("/run"), url="", service_password="", store="", node="dsec", cgroups=unified)
    (directory := settings.node_dir / "keeper").mkdir(parents=True)
    runtime = (DiskRuntime if own_disk else ImageRuntime)(settings, directory)
    runtime.tree.prepare(_NO_LIMIT, 1 << 22)
    await runtime.warm_up()
    for model in (Setup, Refresh, Start, Command, FileCall, Control, Exit, wire.Empty, wire.Failure):
        model.model_rebuild(force=True)  # or every copy of a template would, on first use
    gc.freeze()
    if not own_disk:
        system.add_memory()
    Agent(Host(settings, Client(), directory, runtime))
    await asyncio.Event().wait()
