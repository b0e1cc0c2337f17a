"""What lifecycle does unasked: it notices lost nodes and keepers, requeues, and forgets old records."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

from nats.aio.client import Client
from nats.aio.msg import Msg

from dsec_lifecycle.journal import Journal
from dsec_lifecycle.scheduler import Scheduler
from dsec_schemas import events, wire
from dsec_schemas.errors import SandboxLost
from dsec_schemas.nodes import Heartbeat
from dsec_schemas.state import Batch, Sandbox

TICK = 0.25
KEEP, KEEP_KEYED = 3600.0, 7 * 86400.0
"""How long the record of an ended sandbox stays. Its key is free again after that."""


class Upkeep:
    def __init__(self, nats: Client, journal: Journal, scheduler: Scheduler, node_timeout: float) -> None:
        self._nats, self._journal, self._scheduler, self._state = nats, journal, scheduler, journal.state
        self._node_timeout = node_timeout
        self._silence: dict[str, float] = {}
        self.beats: dict[str, Heartbeat] = {}
        self._keepers: dict[str, set[int]] = {}
        self._old: dict[float, deque[tuple[float, Batch | events.Rejected]]] = {
            KEEP: deque(),
            KEEP_KEYED: deque(),
        }
        journal.observers.append(self._observe)

    def _observe(self, event: events.AnyEvent) -> None:
        batch = self._state.batches.get(event.batch)
        if isinstance(event, events.Rejected):
            self._old[KEEP].append((event.at, event))
        elif batch and not batch.live:
            self._old[KEEP_KEYED if batch.spec.key else KEEP].append((event.at, batch))
        if isinstance(event, events.Assigned):
            self._silence.setdefault(event.node, 0)
        elif isinstance(event, events.Started | events.Moved):
            self._silence.setdefault(event.node, 0)
            self._keepers.setdefault(event.node, set()).add(event.keeper)
            if self._journal.live:
                self._stop_strays(event)
        elif isinstance(event, events.Refused) and self._journal.live:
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
            self._lose(beat.node, "its keeper process ended", lambda sandbox: sandbox.keeper in dead)
        if beat.room or beat.grader_room:
            self._scheduler.wake.set()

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
                self._lose(
                    node,
                    f"it was silent for {self._node_timeout:g} s",
                    lambda sandbox: sandbox.phase != "queued",
                )

    def _forget(self) -> None:
        for age, records in self._old.items():
            while records and records[0][0] < time.time() - age:
                self._state.forget(records.popleft()[1])
