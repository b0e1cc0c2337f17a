"""Giving memory back: from idle sandboxes as a matter of course, and from `batch` work when the node is short.

The order is reclaim, refuse new sandboxes (the agent does that), pause `batch` work, and last the kernel's kill.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable
from weakref import WeakKeyDictionary

from dsec_common.service import background
from dsec_common.settings import Settings
from dsec_nodeagent.capacity import PAUSE_AT, RECLAIM_AT, REFUSE_AT, meminfo, memory_budget
from dsec_nodeagent.container.container import WORTH_RECLAIMING
from dsec_nodeagent.container.runtime import Runtime
from dsec_nodeagent.container.slow import slowly
from dsec_nodeagent.keeper.sandbox import Sandbox

CALM_TICK, SHORT_TICK = 0.5, 0.1
COLD_WHEN_SHORT = 1.0
QUIET = 0.01
"""The share of a CPU below which a background process leaves its sandbox's pages cold."""


class Relief:
    def __init__(self, settings: Settings, runtime: Runtime, sandboxes: Callable[[], Iterable[Sandbox]]) -> None:
        self._after, self._budget = settings.reclaim_after, memory_budget(settings)
        self._runtime, self._sandboxes = runtime, sandboxes
        self._seen: WeakKeyDictionary[Sandbox, tuple[float, float, bool]] = WeakKeyDictionary()
        """For each: when we last looked, its CPU time then, and whether there was nothing more to take."""
        self._benched: list[Sandbox] = []
        self._reclaiming: asyncio.Task[None] | None = None
        self._next_round = 0.0

    def _fullness(self) -> float:
        top = self._runtime.tree.top
        return top.held_memory() / self._budget if top.memory() > self._budget * RECLAIM_AT else 0

    async def run(self) -> None:
        while True:
            fullness, now = self._fullness(), time.monotonic()
            short = fullness > RECLAIM_AT
            due = short or (self._after and now > self._next_round)
            if due and (not self._reclaiming or self._reclaiming.done()):
                self._next_round = now + self._after / 4
                if meminfo("SwapFree"):  # the kernel drops page cache by itself
                    self._reclaiming = background(self._reclaim(short))
            self._bench(fullness)
            await asyncio.sleep(SHORT_TICK if short or self._benched else CALM_TICK)

    async def _reclaim(self, short: bool) -> None:
        """Coldest first. `latency` sandboxes come last, and only when the node is short."""
        age = COLD_WHEN_SHORT if short else self._after
        idle = [
            box for box in self._sandboxes() if box.unasked_for > age and (short or box.order.spec.qos != "latency")
        ]
        for sandbox in sorted(idle, key=lambda box: (box.order.spec.qos == "latency", -box.unasked_for)):
            then, cpu_then, empty = self._seen.get(sandbox, (0, 0, False))
            now, container = time.monotonic(), self._runtime.containers.get(sandbox.id)
            untouched = now - then < sandbox.unasked_for
            if not container or sandbox.unasked_for < age or (empty and untouched and not short):
                continue
            with contextlib.suppress(OSError):  # it may end meanwhile
                cpu = container.group.cpu_seconds()
                empty = container.group.memory() < WORTH_RECLAIMING
                if not empty and untouched and cpu - cpu_then < (now - then) * QUIET:
                    await slowly(container.group.reclaim)
                    empty = True
                self._seen[sandbox] = now, cpu, empty
            await asyncio.sleep(0)

    def _bench(self, fullness: float) -> None:
        """Hold back half of the `batch` work that is running, but never all: some must finish and make room."""
        if fullness < PAUSE_AT and not self._benched:
            return
        batch = [box for box in self._sandboxes() if box.order.spec.qos == "batch"]
        running = [box for box in batch if not box.idle_for and box.pausing.since is None and box not in self._benched]
        if fullness >= PAUSE_AT and len(running) > 1:
            for sandbox in running[(len(running) + 1) // 2 :]:  # the newest
                self._benched.append(sandbox)
                background(sandbox.pausing.bench())
        elif self._benched and (fullness < REFUSE_AT or not running):
            background(self._benched.pop().pausing.unbench())
