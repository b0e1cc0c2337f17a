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
from dsec_nodeagent.capacity import PAUSE_AT, RECLAIM_AT, REFUSE_AT, Memory, meminfo
from dsec_nodeagent.container.container import WORTH_RECLAIMING
from dsec_nodeagent.container.runtime import Runtime
from dsec_nodeagent.container.slow import slowly
from dsec_nodeagent.keeper.sandbox import Sandbox

CALM_TICK, SHORT_TICK = 0.5, 0.1
COLD_WHEN_SHORT = 1.0
LOOK_AGAIN, LOOK_AGAIN_WHEN_SHORT = 600.0, 30.0
"""An idle sandbox is measured ever more rarely, but at least this often: a background process may wake."""
TURN = 30.0
"""How long paused work waits for one that runs, which may be a server and never finish."""
QUIET = 0.01
"""The share of a CPU below which a background process leaves its sandbox's pages cold."""


class Relief:
    def __init__(self, settings: Settings, runtime: Runtime, sandboxes: Callable[[], Iterable[Sandbox]]) -> None:
        self._after, self._memory = settings.reclaim_after, Memory(settings)
        self._runtime, self._sandboxes = runtime, sandboxes
        self._seen: WeakKeyDictionary[Sandbox, tuple[float, float, bool]] = WeakKeyDictionary()
        """For each: when we last looked, its CPU time then, and whether there was nothing more to take."""
        self._bench = Bench(sandboxes)
        self._reclaiming: asyncio.Task[None] | None = None
        self._last_round = 0.0
        self._short = False

    def note_fullness(self) -> float:
        held = self._runtime.tree.top.held_memory()
        fullness = held / self._memory.usable(held)
        self._short = fullness > RECLAIM_AT
        return fullness

    async def run(self) -> None:
        while True:
            fullness, now = self.note_fullness(), time.monotonic()
            gap = CALM_TICK if self._short else self._after / 4
            if gap and now - self._last_round > gap and (not self._reclaiming or self._reclaiming.done()):
                self._last_round = now
                if meminfo("SwapFree"):  # the kernel drops page cache by itself
                    self._reclaiming = background(self.reclaim())
            self._bench.adjust(fullness)
            await asyncio.sleep(SHORT_TICK if self._short or self._bench.waiting else CALM_TICK)

    async def reclaim(self) -> None:
        """Coldest first. `latency` sandboxes come last, and only for as long as the node is short."""
        short = self._short
        age = COLD_WHEN_SHORT if short else self._after
        idle = [
            box for box in self._sandboxes() if box.unasked_for > age and (short or box.order.spec.qos != "latency")
        ]
        for sandbox in sorted(idle, key=lambda box: (box.order.spec.qos == "latency", -box.unasked_for)):
            if short != self._short:
                return
            then, cpu_then, empty = self._seen.get(sandbox, (0, 0, False))
            now, container = time.monotonic(), self._runtime.containers.get(sandbox.id)
            untouched = now - then < sandbox.unasked_for
            rest = min(sandbox.unasked_for / 2, LOOK_AGAIN_WHEN_SHORT if short else LOOK_AGAIN)
            if not container or sandbox.unasked_for < age or (empty and untouched and now - then < rest):
                continue
            with contextlib.suppress(OSError):  # it may end meanwhile
                cpu = container.group.cpu_seconds()
                empty = (empty and cpu == cpu_then) or container.group.memory() < WORTH_RECLAIMING
                if not empty and untouched and cpu - cpu_then < (now - then) * QUIET:
                    await slowly(container.group.reclaim)
                    empty = True
                    self.note_fullness()
                self._seen[sandbox] = now, cpu, empty
            await asyncio.sleep(0)


class Bench:
    """The `batch` work that is held back. One sandbox always has its turn: some must finish and make room."""

    def __init__(self, sandboxes: Callable[[], Iterable[Sandbox]]) -> None:
        self._sandboxes = sandboxes
        self.waiting: list[Sandbox] = []
        self._turn: Sandbox | None = None
        self._turn_ends = 0.0

    def adjust(self, fullness: float) -> None:
        """Pause the newer half of what runs, or else resume the one that has waited longest."""
        if fullness < PAUSE_AT and not self.waiting:
            self._turn = None
            return
        specs = ((box, box.order.spec) for box in self._sandboxes())
        batch = [box for box, spec in specs if spec.qos == "batch" and spec.backend != "fncall"]  # a pool cannot pause
        alive, waiting = set(batch), set(self.waiting)
        self.waiting = [box for box in self.waiting if box in alive]
        running = [box for box in batch if not box.idle_for and box.pausing.since is None and box not in waiting]
        if fullness >= PAUSE_AT and len(running) > 1:
            running.sort(key=lambda box: box is not self._turn)
            if running[0] is not self._turn:
                self._give_turn(running[0])
            for sandbox in running[(len(running) + 1) // 2 :]:
                self.waiting.append(sandbox)
                background(sandbox.pausing.bench())
        elif self.waiting and (fullness < REFUSE_AT or self._turn not in running or time.monotonic() > self._turn_ends):
            self._give_turn(sandbox := self.waiting.pop(0))
            background(sandbox.pausing.unbench())

    def _give_turn(self, sandbox: Sandbox) -> None:
        self._turn, self._turn_ends = sandbox, time.monotonic() + TURN
