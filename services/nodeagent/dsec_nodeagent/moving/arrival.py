"""Taking in a sandbox from another node, or the checkpoint of a parent that is on one."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable

from dsec_common import bus
from dsec_common.service import background
from dsec_nodeagent import layers
from dsec_nodeagent.keeper.sandbox import Sandbox
from dsec_nodeagent.moving import kinds, memory, parcels
from dsec_nodeagent.moving.contents import Contents, Memory
from dsec_nodeagent.moving.messages import POLL, Export, Exported, Parcel, Receive, Settle, Settled
from dsec_nodeagent.network.control import Router
from dsec_nodeagent.vm.drives import scratch
from dsec_schemas import subjects
from dsec_schemas.errors import Error, InfrastructureError, NotFound, SandboxLost
from dsec_schemas.events import Assigned
from dsec_schemas.sandboxes import Get, Info, Origin

AT_ONCE = 4
LINGER = 5.0
"""A fetched checkpoint is kept this long for further children."""
REMEMBERED = 60.0
"""For so long after its end, a repeated request for a move gets the same answer."""

Build = Callable[[str, Assigned, Assigned], Awaitable[Sandbox]]
"""From an id, its order, and the order that its backend is given."""
Enter = Callable[[Sandbox, float], Awaitable[None]]
"""Makes a built sandbox one of the keeper's. It has used its layers since that time."""


class Arrivals:
    def __init__(self, router: Router, build: Build, enter: Enter) -> None:
        self._router, self._host, self._build, self._enter = router, router.host, build, enter
        self._places = asyncio.Semaphore(AT_ONCE)
        self._forks: dict[tuple[str, str], asyncio.Task[object]] = {}
        self.copies: dict[str, asyncio.Future[Error | None]] = {}
        """By parcel. Each is done when the copy is ready, or cannot be made."""

    async def _look_up(self, sandbox_id: str) -> Info | None:
        """Its record, with every event stored so far."""
        while True:
            try:
                subject = subjects.lifecycle(subjects.SYSTEM, "get")
                return await bus.ask(self._host.nats, subject, Get(id=sandbox_id), Info, 3)
            except NotFound:
                return None
            except InfrastructureError:
                await asyncio.sleep(0.2)

    async def _unpack(self, order: Assigned, origin: Origin, parcel: Parcel) -> tuple[object, Contents]:
        """The checkpoint is among the host's while anything refers to it."""
        host = self._host
        with contextlib.ExitStack() as closing:
            await parcels.fetch(host.nats, parcel, 0, fd := scratch(closing, host.settings.node_dir))
            with open(fd, "rb", closefd=False) as file:
                contents = Contents.model_validate_json(file.read())
        checkpoint = await kinds.of(order).unpack(host, order, contents, parcel)
        host.checkpoints[origin.sandbox, origin.checkpoint] = checkpoint
        self._router.inherited[checkpoint] = contents.rules
        return checkpoint, contents

    def expect(self, request: Receive) -> None:
        self.copies[request.parcel.name] = asyncio.get_running_loop().create_future()

    async def take_in(self, request: Receive) -> None:
        """After `expect`."""
        copy, since = self.copies[request.parcel.name], time.time()
        try:
            try:
                sandbox, known = await self._copy(request.order, request.parcel)
            except Exception as error:
                copy.set_result(InfrastructureError(str(error) or repr(error)))
                return
            copy.set_result(None)
            if not await self._is_ours(sandbox.id, request.parcel):
                await sandbox.abandon()
                return
            with sandbox.in_transit():
                await self._enter(sandbox, since)
                await self._wake(sandbox, known)
        finally:
            asyncio.get_running_loop().call_later(REMEMBERED, self.copies.pop, request.parcel.name)

    async def _copy(self, order: Assigned, parcel: Parcel) -> tuple[Sandbox, Memory]:
        """It is built as a fork of the parcel."""
        await layers.mount(self._host.settings, self._host.nats, order.root.layers)
        origin = Origin(sandbox=order.ids[0], checkpoint=parcel.name)
        async with self._places:
            _kept, contents = await self._unpack(order, origin, parcel)
            assert contents.memory
            given = order.model_copy(update={"spec": order.spec.model_copy(update={"origin": origin})})
            return await self._build(origin.sandbox, order, given), contents.memory

    async def _is_ours(self, sandbox_id: str, parcel: Parcel) -> bool:
        """The log decides. While the other keeper is silent, it may still write that the sandbox has moved."""
        subject, here = subjects.keeper(parcel.node, parcel.keeper, "settle"), self._host.settings.node
        while True:
            try:
                answer = await bus.ask(self._host.nats, subject, Settle(parcel=parcel.name), Settled, 2 * POLL)
                if not (over := answer.over):
                    continue
            except InfrastructureError:
                over = False
                await asyncio.sleep(0.5)
            if not (info := await self._look_up(sandbox_id)) or info.ending:
                return False
            if over or info.node != parcel.node:
                return info.node == here

    async def _wake(self, sandbox: Sandbox, known: Memory) -> None:
        processes = kinds.of(sandbox.order).KEEPS_PROCESSES
        with contextlib.suppress(Error):  # a sandbox that cannot go on is lost by its runner
            await memory.take_up(sandbox, known, processes=processes)
        await asyncio.sleep(0)  # its operations are taken up before it can speak of them
        with contextlib.suppress(Error):
            if known.paused_for is not None:
                await sandbox.pausing.pause()
                sandbox.pausing.since = time.monotonic() - known.paused_for
            elif processes:
                async with sandbox.pausing.unswitched():
                    await sandbox.runner.resume()

    async def checkpoint(self, order: Assigned, origin: Origin) -> object:
        """That of a fork whose parent another keeper holds."""
        if not (task := self._forks.get(key := (origin.sandbox, origin.checkpoint))):
            task = self._forks[key] = background(self._fetch(order, origin))
            later = asyncio.get_running_loop().call_later
            task.add_done_callback(lambda done: later(0 if done.exception() else LINGER, self._forks.pop, key))
        return await asyncio.shield(task)

    async def _fetch(self, order: Assigned, origin: Origin) -> object:
        parent, child = await self._look_up(origin.sandbox), "grader" if origin.grader else "fork"
        if parent and parent.ending == "lost":
            raise SandboxLost(f"sandbox {origin.sandbox} was lost before its {child} started: {parent.detail}")
        if not parent or parent.ending or not parent.node:
            raise NotFound(f"sandbox {origin.sandbox} ended before its {child} started")
        if origin.grader:
            raise InfrastructureError(f"a grader starts beside its sandbox, on node {parent.node}")
        subject = subjects.agent(parent.node, "export")
        request = Export(sandbox=origin.sandbox, checkpoint=origin.checkpoint)
        async with self._places:
            while not (parcel := (await parcels.ask(self._host.nats, subject, request, Exported))[0].parcel):
                pass
            return (await self._unpack(order, origin, parcel))[0]
