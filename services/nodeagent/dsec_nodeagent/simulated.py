"""Simulated nodes: stand-ins that take orders, report and send heartbeats as an agent does, and start nothing.

Their only backend is `simulated`, which no real node has, so neither kind is ever sent the other's work. One process
is many nodes. Each has its own consumer and heartbeats, and they share a connection. They answer no command.
"""

import argparse
import asyncio
import contextlib
import functools
import os
import signal
import sys
import time
from collections.abc import AsyncIterator

import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js.api import DeliverPolicy

from dsec_common import bus, service
from dsec_common.event_log import append
from dsec_common.settings import Settings
from dsec_nodeagent import orders
from dsec_nodeagent.capacity import MAX_STARTING
from dsec_nodeagent.pulse import Pulse
from dsec_schemas import events, streams, subjects, wire
from dsec_schemas.fields import GIB, new_id
from dsec_schemas.nodes import Heartbeat
from dsec_schemas.sandboxes import Limits

LARGEST = Limits(cpu=192, memory=1024 * GIB, disk=1024 * GIB, pids=65536)
ABANDONED_AFTER = 300
"""Seconds after which NATS deletes the consumer of a node that was killed."""


class Node:
    def __init__(self, nats: Client, name: str, capacity: int, start_time: float) -> None:
        self._nats, self._name, self._capacity, self._start_time = nats, name, capacity, start_time
        self._keeper = time.time_ns()
        self._held: dict[str, tuple[str, str]] = {}
        """Each sandbox's project and batch."""
        self._starting = 0
        self._seen: dict[str, int] = {}
        self._pulse = Pulse()
        self._leaving = False

    async def join(self) -> None:
        options = {"deliver_policy": DeliverPolicy.NEW, "inactive_threshold": ABANDONED_AFTER}
        await orders.follow(self._nats, self._name, self._obey, **options)
        await self._nats.subscribe(subjects.ROLL_CALL, cb=self._beat)
        await self._beat()
        service.background(self._keep_beating(), vital=True)

    async def leave(self) -> None:
        """End what it holds, so that nothing counts as lost."""
        self._leaving = True
        await self._beat()
        batches: dict[tuple[str, str], list[str]] = {}
        for sandbox_id, owner in self._held.items():
            batches.setdefault(owner, []).append(sandbox_id)
        for (project, batch), ids in batches.items():
            for first in range(0, len(ids), events.MOST_IDS):
                some = ids[first : first + events.MOST_IDS]
                ended = events.Ended(project=project, batch=batch, node=self._name, ids=some, ending="stopped")
                await append(self._nats, ended, patience=10)
        with contextlib.suppress(nats.errors.Error):
            await self._nats.jetstream().delete_consumer(streams.EVENTS, f"node-{self._name}")

    async def _obey(self, message: Msg) -> None:
        order = events.parse(message.data)
        if isinstance(order, events.Assigned):
            await self._start(order)
        elif isinstance(order, events.Stopping | events.Closed):
            for sandbox_id in order.ids:
                self._held.pop(sandbox_id, None)
            self._pulse.note(len(order.ids))
            if isinstance(order, events.Stopping):
                await append(self._nats, order.answer(events.Ended, order.ids, ending="stopped"))

    async def _start(self, order: events.Assigned) -> None:
        self._seen[order.ticket.placer] = max(order.ticket.serial, self._seen.get(order.ticket.placer, 0))
        room, reason = self._room() if order.spec.backend == "simulated" else (0, "it is simulated")
        refused = [key for key in order.ids if key not in self._held][room:]
        accepted = [key for key in order.ids if key not in refused] if refused else order.ids
        self._held.update(dict.fromkeys(accepted, (order.project, order.batch)))
        self._starting += len(accepted)
        self._pulse.note(len(order.ids))
        if refused:
            await self._beat()
            await append(self._nats, order.answer(events.Refused, refused, attempt=order.attempt, reason=reason))
        if accepted:
            if self._start_time:
                await asyncio.sleep(self._start_time)
            await append(self._nats, order.answer(events.Started, accepted, keeper=self._keeper))
            self._starting -= len(accepted)
            self._pulse.note(len(order.ids))

    def _room(self) -> tuple[int, str]:
        if self._leaving:
            return 0, "it is leaving"
        return self._capacity - len(self._held), f"it holds at most {self._capacity:,}"

    async def _beat(self, _roll_call: Msg | None = None) -> None:
        room, reason = min(self._room(), (max(0, MAX_STARTING - self._starting), f"it starts {MAX_STARTING} at a time"))
        heartbeat = Heartbeat(
            node=self._name,
            at=time.time_ns(),
            keepers=[self._keeper],
            backends=["simulated"],
            largest=LARGEST,
            capacity=self._capacity,
            sandboxes=len(self._held),
            room=room,
            nearest_limit=reason,
            seen=self._seen,
        )
        self._pulse.sent(room)
        await self._nats.publish(subjects.heartbeat(self._name), wire.encode(heartbeat))

    async def _keep_beating(self) -> None:
        while True:
            await self._pulse.due()
            await self._beat()


def _end_with_input() -> None:
    if not os.read(0, 4096):
        asyncio.get_running_loop().remove_reader(0)
        signal.raise_signal(signal.SIGTERM)


@contextlib.asynccontextmanager
async def serve(options: argparse.Namespace, settings: Settings) -> AsyncIterator[None]:
    nats, prefix = await bus.connect(settings), f"sim-{new_id()[:4]}"
    nodes = [Node(nats, f"{prefix}-{n}", options.capacity, options.start_time) for n in range(options.nodes)]
    for node in nodes:
        await node.join()
    await nats.flush()
    asyncio.get_running_loop().add_reader(0, _end_with_input)
    yield
    await asyncio.gather(*(node.leave() for node in nodes))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Simulated nodes, until standard input, a pipe, is closed.")
    parser.add_argument("--nodes", type=int, required=True)
    parser.add_argument("--capacity", type=int, required=True)
    parser.add_argument("--start-time", type=float, default=0)
    service.run(functools.partial(serve, parser.parse_args(sys.argv[1:])))
