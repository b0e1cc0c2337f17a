"""Offering a load through the SDK, as a trainer would. No arrival waits for an earlier one, but for the ramp."""

import asyncio
import contextlib
import random
import time
from collections.abc import Callable, Coroutine
from typing import Any, Unpack

from dsec.client import AsyncClient, CreateOptions
from dsec.loadgen import guard
from dsec.loadgen.report import Latency, Report, Tally
from dsec.loadgen.shapes import Arrival, Load
from dsec.loadgen.simulation import Simulation
from dsec.sandbox import AsyncSandbox
from dsec_schemas.errors import Error
from dsec_schemas.fields import new_id

TICK = 0.2
STOPS_AT_ONCE = 64
MANY_FAILURES = 100
"""A real load stops at this many, if they are more than a tenth of its starts."""


class Run:
    def __init__(
        self, client: AsyncClient, load: Load, real: bool, image: str, command: str | None, options: CreateOptions
    ) -> None:
        self._client, self._load, self._image, self._command = client, load, image, command
        self.job = options.pop("job", None) or f"loadgen-{new_id()[:6]}"
        self._options, self._total = options, load.sandboxes
        self._ramp = guard.Ramp() if real else None
        self._chance = random.Random(0)
        self._held: dict[AsyncSandbox, asyncio.TimerHandle | None] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._began = time.perf_counter()
        self._failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.tally = Tally()

    def now(self) -> float:
        return time.perf_counter() - self._began

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        def done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()) and not self._failure.done():
                self._failure.set_exception(error)

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(done)

    async def run(self, progress: Callable[[int], object] | None) -> None:
        """Until every request has its outcome, and every command its result."""
        self._spawn(self._dispatch())
        guarded = 0.0
        while not self._failure.done() and not self._served:
            await asyncio.wait([self._failure], timeout=TICK)
            if progress:
                progress(len(self.tally.started) + self.tally.failed["create"])
            for usage in guard.host_usage():
                usage.check()
            if self._ramp:
                self._guard_failures()
                if self.now() > guarded + 10 * TICK:
                    guarded = self.now()
                    self._spawn(self._guard_nodes())
        if self._failure.done():
            self._failure.result()

    @property
    def _served(self) -> bool:
        tally = self.tally
        ran = len(tally.command) + tally.failed["command"] if self._command else len(tally.started)
        return ran + tally.failed["create"] == self._total

    def _guard_failures(self) -> None:
        if (failed := self.tally.failed.total()) >= max(MANY_FAILURES, len(self.tally.started) / 10):
            raise guard.Overload(f"{failed:,} failures")

    async def _guard_nodes(self) -> None:
        """It names a job that has no sandboxes, so that none is measured."""
        for name, node in (await self._client.top(job=f"loadgen-{new_id()}")).nodes.items():
            guard.Usage(f"memory of node {name}", node.usage.memory, node.memory_budget).check()

    async def _dispatch(self) -> None:
        for number, arrival in enumerate(self._load.arrivals):
            if (early := arrival.at - self.now()) > 0 or number % 64 == 0:
                await asyncio.sleep(max(0, early))
            left = arrival.size
            while left:
                count = await self._ramp.take(left) if self._ramp else left
                left -= count
                self._spawn(self._create(arrival, count))

    async def _create(self, arrival: Arrival, count: int) -> None:
        self.tally.lag = max(self.tally.lag, self.now() - arrival.at)
        options = self._options | {"job": f"{self.job}-{arrival.job}"[:128] if arrival.job else self.job}
        each = self._client.create_each(count, arrival.image or self._image, return_exceptions=True, **options)
        try:
            async with contextlib.aclosing(each):
                async for outcome in each:
                    count -= 1
                    self._note(arrival, outcome)
        except Error as error:
            for _ in range(count):
                self._note(arrival, error)

    def _note(self, arrival: Arrival, outcome: AsyncSandbox | Error) -> None:
        if isinstance(outcome, Error):
            self.tally.fail("create", outcome)
            if self._ramp:
                self._ramp.ended(had_started=False)
            return
        self.tally.started.append(now := self.now())
        self.tally.create.append(max(0, now - arrival.at))
        if self._ramp:
            self._ramp.started()
            self._held[outcome] = None
        if self._command:
            self._spawn(self._use(outcome, arrival, self._command))
        else:
            self._let_live(outcome, arrival)

    async def _use(self, sandbox: AsyncSandbox, arrival: Arrival, command: str) -> None:
        began = self.now()
        try:
            if (result := await sandbox.run(command, max_output=1024)).ok:
                self.tally.command.append(self.now() - began)
            else:
                self.tally.fail("command", f"{result.status}, code {result.exit_code}: {result.stderr.strip()}")
        except Error as error:
            self.tally.fail("command", error)
        self._let_live(sandbox, arrival)

    def _let_live(self, sandbox: AsyncSandbox, arrival: Arrival) -> None:
        if arrival.life is not None:
            life = arrival.life * self._chance.lognormvariate(0, arrival.spread)
            self._held[sandbox] = asyncio.get_running_loop().call_later(life, lambda: self._spawn(self._end(sandbox)))

    async def _end(self, sandbox: AsyncSandbox) -> None:
        began = self.now()
        if await self._stop(sandbox):
            self.tally.stopped.append(self.now())
            self.tally.stop.append(self.now() - began)
        del self._held[sandbox]
        if self._ramp:
            self._ramp.ended(had_started=True)

    async def _stop(self, sandbox: AsyncSandbox) -> bool:
        try:
            await sandbox.stop()
        except Error as error:
            self.tally.fail("stop", error)
            return False
        return True

    async def clear(self) -> None:
        """Cancel what is queued, and stop what is real. Simulated nodes stop their own when they leave."""
        for pending in (*self._held.values(), *self._tasks):
            if pending:
                pending.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        turns = iter(self._held if self._ramp else ())

        async def stop_some() -> None:
            for sandbox in turns:
                await self._stop(sandbox)

        await asyncio.gather(*(stop_some() for _ in range(STOPS_AT_ONCE)))


async def offer(
    client: AsyncClient,
    load: Load,
    *,
    simulation: Simulation | None = None,
    image: str = "python",
    command: str | None = None,
    progress: Callable[[int], object] | None = None,
    **options: Unpack[CreateOptions],
) -> Report:
    """Offer `load` to the simulation's nodes, or else to the real ones, where each sandbox runs `command` once.

    `progress` is told how many have an outcome.
    """
    if simulation:
        options["backend"], command, nodes = "simulated", None, simulation.nodes
    else:
        nodes = sum(not name.startswith("sim-") for name in (await client.top(job=f"loadgen-{new_id()}")).nodes)
    for name in dict.fromkeys(arrival.image or image for arrival in load.arrivals):  # a first use is not the load
        await (await client.create(name, **options.copy())).stop()
    run, stopped_early = Run(client, load, not simulation, image, command, options), None
    try:
        await run.run(progress)
    except guard.Overload as reason:
        stopped_early = str(reason)
    finally:
        ended = run.now()
        await run.clear()
    tally = run.tally
    seconds = tally.started[-1] if tally.started else ended
    return Report(
        shape=load.shape,
        nodes="simulated" if simulation else "real",
        node_count=nodes,
        job=run.job,
        requests=len(load.arrivals),
        offered=load.sandboxes,
        started=len(tally.started),
        failures=tally.failures,
        seconds=seconds,
        rate=len(tally.started) / seconds,
        create=Latency.of(tally.create),
        command=Latency.of(tally.command),
        stop=Latency.of(tally.stop),
        lag=tally.lag,
        stopped_early=stopped_early,
        timeline=tally.timeline(load, ended),
    )
