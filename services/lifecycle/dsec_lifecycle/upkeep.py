"""What lifecycle does unasked: it notices lost nodes and keepers, requeues, and forgets old records."""

import asyncio
import heapq
import itertools
import time
from collections.abc import Callable

from nats.aio.client import Client
from nats.aio.msg import Msg

from dsec_common.bus import Away
from dsec_common.service import background
from dsec_common.settings import Settings
from dsec_lifecycle.journal import Journal
from dsec_lifecycle.scheduler import Scheduler
from dsec_schemas import events, wire
from dsec_schemas.errors import SandboxLost
from dsec_schemas.nodes import Heartbeat
from dsec_schemas.sandboxes import SHARDS
from dsec_schemas.state import Batch, Sandbox, State

TICK = 0.25
KEEP_KEYED = 7 * 86400.0
"""How long the record of an ended sandbox with a key stays. The key is free again after that."""
_MAY_END = ("ended", "closed", "stopping", "refused")


class Upkeep:
    def __init__(self, nats: Client, journal: Journal, scheduler: Scheduler, settings: Settings) -> None:
        self._nats, self._journal, self._scheduler, self._state = nats, journal, scheduler, journal.state
        self._node_timeout = settings.node_timeout
        self._silence: dict[str, float] = {}
        self.beats: dict[str, Heartbeat] = {}
        self._keepers: dict[str, set[int]] = {}
        self._keep, self._ended_keys = settings.ended_seconds, settings.ended_keys
        self._old: dict[float, list[tuple[float, int, Batch | events.Rejected]]] = {self._keep: [], KEEP_KEYED: []}
        """Heaps, by the time of the end."""
        self._serial = itertools.count()
        journal.observers.append(self._observe)
        journal.heirs.append(self._inherit)
        journal.mourners.append(self._prune)

    def _prune(self) -> None:
        for records in self._old.values():
            records[:] = sorted(
                old
                for old in records
                if isinstance(batch := old[2], events.Rejected) or self._state.batches.get(batch.id) is batch
            )

    def _inherit(self, state: State) -> None:
        for batch in state.batches.values():
            if not batch.live:
                self._age(batch, max(sandbox.ended_at or 0 for sandbox in batch.sandboxes))
        for rejected in state.rejected(range(SHARDS)):
            self._age(rejected, rejected.at)
        for node, keeper in {(sandbox.placed_on, sandbox.keeper) for sandbox in state.live.values()}:
            if node:
                self._silence.setdefault(node, 0)
                self._keepers.setdefault(node, set()).update([keeper] if keeper is not None else [])

    def _age(self, record: Batch | events.Rejected, at: float) -> None:
        keep = KEEP_KEYED if isinstance(record, Batch) and record.spec.key else self._keep
        heapq.heappush(self._old[keep], (at, next(self._serial), record))

    def _observe(self, event: events.AnyEvent) -> None:
        if event.type == "rejected":
            self._age(event, event.at)
        elif event.type in _MAY_END and (batch := self._state.batches.get(event.batch)) and not batch.live:
            self._age(batch, event.at)
        if isinstance(event, events.Assigned):
            self._silence.setdefault(event.node, 0)
        elif isinstance(event, events.Started | events.Moved):
            self._silence.setdefault(event.node, 0)
            self._keepers.setdefault(event.node, set()).add(event.keeper)
            self._stop_strays(event)
        elif isinstance(event, events.Refused):
            for sandbox_id in reversed(event.ids):
                if (sandbox := self._state.live.get(sandbox_id)) and sandbox.phase == "queued":
                    self._scheduler.requeue(sandbox)

    def _stop_strays(self, event: events.Started | events.Moved) -> None:
        """A node started what has since ended or gone elsewhere, or took in what its last node was told to stop."""
        live = self._state.live
        if isinstance(event, events.Moved):
            ids = [key for key in event.ids if key not in live or live[key].phase == "stopping"]
        else:
            ids = [key for key in event.ids if key not in live or live[key].node != event.node]
        if ids:
            self._journal.write(events.Stopping(project=event.project, batch=event.batch, node=event.node, ids=ids))

    async def hear(self, message: Msg) -> None:
        beat = wire.decode(Heartbeat, message.data)
        self._silence[beat.node], self.beats[beat.node] = 0, beat
        known = self._keepers.setdefault(beat.node, set())
        if dead := {keeper for keeper in known if keeper < beat.at and keeper not in beat.keepers}:
            known -= dead
            background(self._lose_keepers(beat.node, dead), vital=True)
        if beat.room or beat.grader_room:
            self._scheduler.room_appeared()

    async def _caught_up(self) -> bool:
        """Before a verdict: the log may already say how they ended, and callers must not be told otherwise."""
        try:
            await self._journal.catch_up()
        except Away:
            return False
        return True

    async def _lose_keepers(self, node: str, dead: set[int]) -> None:
        if await self._caught_up():
            self._lose(node, "its keeper process ended", lambda sandbox: sandbox.keeper in dead)
        else:
            self._keepers[node] |= dead  # for the next heartbeat

    async def _lose_node(self, node: str) -> None:
        if not await self._caught_up():  # we may be the one that is cut off
            self._silence.setdefault(node, 0)
        elif node not in self.beats:
            self._lose(node, f"it was silent for {self._node_timeout:g} s", lambda sandbox: sandbox.phase != "queued")

    def _lose(self, node: str, cause: str, affected: Callable[[Sandbox], bool]) -> None:
        lost = [sandbox for sandbox in self._state.live.values() if sandbox.node == node and affected(sandbox)]
        self._scheduler.close(lost, "lost", SandboxLost(f"the sandbox was lost on node {node}: {cause}"))

    async def run(self) -> None:
        while True:
            await asyncio.sleep(TICK)
            self._scheduler.expire()
            self._forget()
            if self._nats.is_connected:  # silence counts in ticks, so that our own stall or outage loses no node
                self._count_silence()

    def _count_silence(self) -> None:
        for node in list(self._silence):
            self._silence[node] += TICK
            if self._silence[node] > self._node_timeout:
                del self._silence[node]
                self.beats.pop(node, None)
                background(self._lose_node(node), vital=True)

    def _forget(self) -> None:
        for age, records in self._old.items():
            while records and records[0][0] < time.time() - age:
                self._state.forget(heapq.heappop(records)[2])
        keyed, most = self._old[KEEP_KEYED], self._ended_keys * len(self._journal.owned) // SHARDS
        while len(keyed) > most and keyed[0][0] < time.time() - self._keep:
            self._state.forget(heapq.heappop(keyed)[2])
