"""Sending sandboxes, and the checkpoints of forks, off this node."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from weakref import WeakKeyDictionary

from dsec_common import bus
from dsec_common.changes import Changes
from dsec_common.service import background
from dsec_nodeagent.keeper.operation import Operation
from dsec_nodeagent.keeper.sandbox import Sandbox
from dsec_nodeagent.moving import kinds, memory, parcels
from dsec_nodeagent.moving.contents import Contents
from dsec_nodeagent.moving.messages import POLL, Export, Exported, Parcel, Receive, Received, Staying
from dsec_nodeagent.network.control import Router
from dsec_schemas import events, subjects
from dsec_schemas.errors import Error, InfrastructureError, NotFound
from dsec_schemas.nodes import Ask, Drain, Placed, Relocate, brief
from dsec_schemas.operations import Record

log = logging.getLogger(__name__)

AT_ONCE = 4
LEASE = 1.5
"""No move begins once the agent has not asked for one for this long."""
RETRY, RETRY_FACTOR = 1.0, 4
"""A sandbox stands still during each try. It runs for a second after a failure, and after further ones for longer."""
LONGEST_MOVE = 1800.0
FORK_PATIENCE = 600.0
"""With a client that has made a checkpoint, and not said that its forks have started."""
LINGER = 3.0
"""Once they have, its parcel is kept this long after its last use."""


class Departures:
    def __init__(
        self, router: Router, outbox: parcels.Outbox, leave: Callable[[events.Moved], Awaitable[None]]
    ) -> None:
        """`leave` ends the original of a sandbox, and then writes the event."""
        self._router, self._host, self._outbox, self._leave = router, router.host, outbox, leave
        self._places = asyncio.Semaphore(AT_ONCE)
        self._request, self._until = Drain(), 0.0
        self._trying: set[Sandbox] = set()
        self._failures: WeakKeyDictionary[Sandbox, tuple[float, str]] = WeakKeyDictionary()
        """When to try again, and why the last try failed."""
        self._tried: WeakKeyDictionary[Sandbox, set[str]] = WeakKeyDictionary()
        """The nodes that each has been offered to. One that cannot take it may well stay the emptiest."""
        self._exports: dict[tuple[str, str], asyncio.Task[Parcel]] = {}

    def drain(self, request: Drain, sandboxes: list[Sandbox]) -> Staying:
        self._request, self._until = request, time.monotonic() + LEASE
        reasons = defaultdict(list)
        for sandbox in sandboxes:
            due, failure = self._failures.get(sandbox, (0, None))
            bar = self._bar(sandbox)
            if not bar and sandbox not in self._trying and time.monotonic() > due:
                self._trying.add(sandbox)
                background(self._try(sandbox))
            on_its_way = "it is on its way" if sandbox.moving else None
            reasons[bar or failure or on_its_way or _obstacle(sandbox) or "it waits its turn"].append(sandbox.id)
        return Staying(reasons=reasons)

    def _bar(self, sandbox: Sandbox) -> str | None:
        spec = sandbox.order.spec
        if spec.backend == "fncall":
            return "a pool of function calls ends when it is idle"
        if spec.is_grader:
            return "a grader ends with its grade"
        if spec.backend == "container" and not self._request.drop_processes:
            return "a container moves only if it may drop its processes"
        return None

    async def _try(self, sandbox: Sandbox) -> None:
        sandbox.watcher = Changes()
        try:
            if not await sandbox.watcher.until(lambda: not _obstacle(sandbox), POLL):  # a busy one rests only briefly
                self._failures.pop(sandbox, None)
                return
            async with self._places:
                if time.monotonic() < self._until and not (self._bar(sandbox) or _obstacle(sandbox)):
                    await self._attempt(sandbox)
        finally:
            sandbox.watcher = None
            self._trying.remove(sandbox)

    async def _attempt(self, sandbox: Sandbox) -> None:
        began = time.monotonic()
        try:
            with sandbox.in_transit():
                await self._move(sandbox, await self._place(sandbox))
        except (Error, OSError) as error:
            now, factor = time.monotonic(), RETRY_FACTOR * (sandbox in self._failures)
            self._failures[sandbox] = now + RETRY + factor * (now - began), str(error)[:300]
            await asyncio.sleep(0.1)  # thousands may be waiting for the same answer

    async def _place(self, sandbox: Sandbox) -> events.Assigned:
        """The order for its next node."""
        order, tried = sandbox.order, self._tried.setdefault(sandbox, set())
        spec = order.spec
        ask = Ask(
            count=1,
            backend=spec.backend,
            limits=spec.limits(),
            node_labels=spec.node_labels,
            layers=brief(order.root.layers),
            avoid=[order.node, *(tried or spec.avoid_nodes)],
        )
        placed = await bus.ask(self._host.nats, subjects.RELOCATE, Relocate(project=order.project, ask=ask), Placed, 2)
        if not placed.shares or (share := placed.shares[0]).node == order.node:
            raise InfrastructureError(
                f"no other node can take it: {placed.never or placed.waiting_for or 'none has room'}"
            )
        if share.node in tried:  # no other has room, so they all get another turn
            tried.clear()
        tried.add(share.node)
        changes = {"node": share.node, "ticket": share.ticket, "why": share.why, "attempt": order.attempt + 1}
        return order.model_copy(update=changes | {"ids": [sandbox.id]})

    async def _move(self, sandbox: Sandbox, order: events.Assigned) -> None:
        kind, runner, parcel = kinds.of(order), sandbox.runner, None
        try:
            async with sandbox.pausing.unswitched():
                sandbox.require_here()
                async with kind.standing_still(runner) as checkpoint:
                    if reason := _unready(sandbox):  # an operation has ended at the last moment
                        raise InfrastructureError(reason)
                    contents = Contents(rules=sandbox.network.rules)
                    parts = kind.pack(checkpoint(), contents)
                    contents.memory = memory.write_down(sandbox, kind.lost_shells(runner))
                    parcel = await self._outbox.offer(contents, parts)
                    keeper = await self._hand_over(sandbox, Receive(order=order, parcel=parcel))
                    fields = {
                        "source": sandbox.order.node,
                        "keeper": keeper,
                        "attempt": order.attempt,
                        "why": order.why,
                    }
                    leaving = self._leave(order.answer(events.Moved, order.ids, **fields))
                    runner.kill()
            await leaving
        except (Error, OSError) as error:
            log.warning("it did not move to node %s: %s", order.node, error, extra={"sandbox": sandbox.id})
            raise InfrastructureError(f"a move to node {order.node} failed: {error}") from None
        finally:
            if parcel:
                background(self._outbox.withdraw(parcel))

    async def _hand_over(self, sandbox: Sandbox, request: Receive) -> int:
        """Returns the keeper that has a copy ready. The original has not been stopped or lost meanwhile."""
        subject, first = subjects.agent(request.order.node, "receive"), None
        deadline = time.monotonic() + LONGEST_MOVE
        while time.monotonic() < deadline:
            answer, _ = await parcels.ask(self._host.nats, subject, request, Received)
            sandbox.require_here()
            if answer.keeper != (first := first or answer.keeper):
                raise InfrastructureError("the keeper that was to take it has ended")
            if answer.ready:
                return first
        raise InfrastructureError(f"it took over {LONGEST_MOVE:g} s")

    async def export(self, parent: Sandbox, request: Export) -> Exported:
        key = request.sandbox, request.checkpoint
        if not (task := self._exports.get(key)):
            if (checkpoint := self._host.checkpoints.get(key)) is None or checkpoint not in self._router.inherited:
                raise NotFound(f"the state that sandbox {parent.id} kept for this fork is gone")
            task = self._exports[key] = asyncio.create_task(self._offer(parent.order, checkpoint))
            background(self._expire(key, task, parent))
        if not (await asyncio.wait([task], timeout=POLL))[0]:
            return Exported()
        self._outbox.touch(task.result())
        return Exported(parcel=task.result())

    async def _offer(self, order: events.Assigned, checkpoint: object) -> Parcel:
        contents = Contents(rules=self._router.inherited[checkpoint])
        return await self._outbox.offer(contents, kinds.of(order).pack(checkpoint, contents))

    async def _expire(self, key: tuple[str, str], task: asyncio.Task[Parcel], parent: Sandbox) -> None:
        def patience() -> float:
            checkpoint = self._host.checkpoints.get(key)
            wanted = checkpoint is not None and any(op.holds is checkpoint for op in parent.ledger.held.values())
            return FORK_PATIENCE if wanted else LINGER

        try:
            parcel = await task
            while self._outbox.unused_for(parcel) < patience():
                await asyncio.sleep(1)
        finally:
            del self._exports[key]
        await self._outbox.withdraw(parcel)


def _only_logged(op: Operation) -> bool:
    """It waits for its client's value, and can do that on any node. A grade may have a grader on this one."""
    return isinstance(op.action, Record) and op.action.name != "grade" and op.started


def _unready(sandbox: Sandbox) -> str | None:
    kind = kinds.of(sandbox.order)
    for op in sandbox.ledger.held.values():
        if op.end is None and (op.ran or op.cancelled or not (_only_logged(op) or kind.can_leave(sandbox.runner, op))):
            return "a command is running" if op.command else f"an operation ({op.action.kind}) is under way"
        if op.holds and time.monotonic() - op.touched < FORK_PATIENCE:
            return "its forks or its grader are starting"
    return None


def _obstacle(sandbox: Sandbox) -> str | None:
    if sandbox.gone or sandbox.moving:
        return "it is arriving or ending"
    return "it is held back until the node has memory" if sandbox.pausing.benched else _unready(sandbox)
