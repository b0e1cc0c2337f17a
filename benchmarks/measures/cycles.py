"""Create, run, stop, sustained. Each system gets the concurrency at which short trials find it fastest.

The clock stops when the host is idle again, so teardown counts even if it goes on after `stop` has returned.
"""

import asyncio
import functools
from collections.abc import Callable, Iterator, Sequence

import uvloop

from benchmarks.harness import host
from benchmarks.harness.bench import Bench
from benchmarks.harness.guard import ramp
from benchmarks.harness.report import Figure
from benchmarks.harness.timing import repeat, timed
from benchmarks.systems import COMMAND, cycle, expect
from benchmarks.systems.engine import Docker
from benchmarks.systems.sdk import ASYNC, Dsec

Cycles = Callable[[int, int], None]
"""Makes this many cycles, this many at once."""


def _in_threads(bench: Bench, work: Callable[[], None]) -> Cycles:
    def guarded() -> None:
        bench.guard.check()
        work()

    return functools.partial(repeat, guarded)


def in_tasks(bench: Bench, system: Dsec) -> Cycles:
    async def cycles(count: int, at_once: int) -> None:
        turns = iter(range(count))

        async def worker() -> None:
            for _ in turns:
                bench.guard.check()
                async with client.create("python") as sandbox:
                    expect((await sandbox.run(COMMAND)).stdout_bytes)

        async with system.async_client() as client:
            await asyncio.gather(*(worker() for _ in range(at_once)))

    return lambda count, at_once: uvloop.run(cycles(count, at_once))


def _sustain(bench: Bench, name: str, cycles: Cycles, count: int, choices: Sequence[int]) -> Iterator[Figure]:
    trial = max(count // 10, max(choices))
    at_once = min(choices, key=lambda choice: timed(functools.partial(cycles, trial, choice)))
    for step in ramp(count)[:3]:  # with the trials, this also uses up any warm pool
        if step < count:
            cycles(step, at_once)
    was_idle = bench.settle() is not None
    cpu = host.cpu_seconds()
    seconds = timed(lambda: cycles(count, at_once))
    basis = f"n={count:,}, {at_once} at once"
    if was_idle and (tail := host.settle(60)) is not None:
        seconds += tail
    else:
        basis += "; the host was busy, so late teardown is not counted"
    yield Figure("Create-run-stop cycles", name, count / seconds, "cycles/s", basis)
    yield Figure("Host CPU per cycle", name, (host.cpu_seconds() - cpu) / count * 1000, "ms", "client included")


def dsec(bench: Bench) -> Iterator[Figure]:
    count = bench.load(5000, 200)
    with bench.dsec() as system:
        yield from _sustain(bench, system.name, _in_threads(bench, lambda: cycle(system)), count, (4, 16, 32, 64))
        yield from _sustain(bench, ASYNC, in_tasks(bench, system), count, (4, 16, 32, 64))


def docker(bench: Bench) -> Iterator[Figure]:
    choices = (2, 4) if bench.quick else (1, 2, 4, 8, 16)
    with bench.docker() as usual:
        for system in (usual, Docker(usual.api, networking=False)):
            work = _in_threads(bench, functools.partial(cycle, system))
            yield from _sustain(bench, system.name, work, bench.size(400, 16), choices)


def bubblewrap(bench: Bench) -> Iterator[Figure]:
    system = bench.bubblewrap
    yield from _sustain(bench, system.name, _in_threads(bench, system.cycle), bench.size(5000, 100), (1, 2, 4, 8, 16))
