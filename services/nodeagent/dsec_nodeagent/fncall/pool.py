"""A pool's cells: made as calls need them, and let go when they stand idle."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator, Coroutine, Iterator
from typing import Any

from dsec_common.service import background
from dsec_nodeagent.fncall.cell import Cell
from dsec_nodeagent.fncall.lane import IMPORT_MEMORY, Lane
from dsec_nodeagent.fncall.turns import Claim, Places
from dsec_nodeagent.keeper.backend import Host
from dsec_nodeagent.keeper.machine import Machine
from dsec_schemas.errors import Error, InfrastructureError
from dsec_schemas.events import Assigned
from dsec_schemas.fields import GIB

COMPILER_MEMORY = 2 * GIB
LANE_IDLE = 5.0
"""A lane that has waited this long for a call goes, unless it is the pool's last."""
GRACE = 0.1
"""A call that is no longer wanted has this long to end by itself, which saves its lane."""


class Pool:
    def __init__(self, host: Host, pool_id: str, order: Assigned, room: Places) -> None:
        self._host, self._id, self._order, self.room = host, pool_id, order, room
        self._numbers = itertools.count()
        self._cells: set[Cell] = set()
        self._idle: list[tuple[float, Lane]] = []
        self._chores: set[asyncio.Task[None]] = set()
        self._killed = False
        self._timer = asyncio.get_running_loop().call_later(LANE_IDLE, self._shrink)

    async def _machine(self, memory: int, extra_memory: int = 0, extra_pids: int = 0) -> Machine:
        order, name = self._order, f"{self._id}.{next(self._numbers)}"
        spec = order.spec.model_copy(update={"memory": memory})
        limits = spec.model_copy(update={"memory": memory + extra_memory, "pids": spec.pids + extra_pids})
        container = await self._host.runtime.create(name, order.project, limits, order.root.layers, "/")
        return Machine(container, spec, order.root, self._host.settings.node_dir)

    @contextlib.asynccontextmanager
    async def container(self, claim: Claim, *, compiler: bool = False) -> AsyncIterator[Cell]:
        """A new container, as soon as the node has room."""
        memory = self._order.spec.memory
        await self.room.enter(self, claim)
        cell = None
        try:
            cell = Cell(await self._machine(max(memory, COMPILER_MEMORY) if compiler else memory))
            with self._holding(cell, claim):
                yield cell
        finally:
            self._chore(self._vacate(cell))

    @contextlib.asynccontextmanager
    async def lane(self, claim: Claim) -> AsyncIterator[Lane]:
        """A prepared lane, as soon as the node has room. Its place is free again once it is ready for the next."""
        await self.room.enter(self, claim)
        lane, again = None, False
        try:
            claim.check()
            while self._idle and not lane:
                if (lane := self._idle.pop()[1]).ended:
                    self._chore(self._destroy(lane))
                    lane = None
            new = not lane
            if not lane:
                lane = Lane(await self._machine(self._order.spec.memory, IMPORT_MEMORY, 1), self._host.runtime.builder)
            with self._holding(lane, claim):
                if new:
                    await lane.open()
                yield lane
                again = True
        finally:
            self._chore(self._vacate(lane, again))

    @contextlib.contextmanager
    def _holding(self, cell: Cell, claim: Claim) -> Iterator[None]:
        self._cells.add(cell)
        if self._killed:
            raise InfrastructureError("the pool has ended")
        loop = asyncio.get_running_loop()
        with (
            contextlib.ExitStack() as held,
            claim.ending_by(lambda: held.callback(loop.call_later(GRACE, cell.kill).cancel)),
        ):
            yield

    async def _vacate(self, cell: Cell | None, again: bool = False) -> None:
        try:
            if again and isinstance(cell, Lane):
                with contextlib.suppress(Error, OSError):  # the next call makes a lane, and learns what is wrong
                    if cell.reusable:
                        await cell.prepare()
                        self._idle.append((time.monotonic(), cell))
                        return
            if cell:
                await self._destroy(cell)
        finally:
            self.room.leave()

    async def _destroy(self, cell: Cell) -> None:
        self._cells.discard(cell)
        await cell.destroy()

    def _chore(self, work: Coroutine[Any, Any, None]) -> None:
        self._chores.add(task := background(work))
        task.add_done_callback(self._chores.discard)

    def _shrink(self) -> None:
        while len(self._idle) > 1 and time.monotonic() - self._idle[0][0] > LANE_IDLE:
            self._chore(self._destroy(self._idle.pop(0)[1]))
        self._timer = asyncio.get_running_loop().call_later(LANE_IDLE / 2, self._shrink)

    def kill(self) -> None:
        self._killed = True
        self._timer.cancel()
        for cell in self._cells:
            cell.kill()

    async def destroy(self) -> None:
        while self._chores:
            await asyncio.wait(self._chores)
        await asyncio.gather(*map(self._destroy, list(self._cells)))
