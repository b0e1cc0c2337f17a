"""From asking for a sandbox to holding its first command's output, one at a time."""

import time
from collections.abc import Callable, Iterator

import uvloop

from benchmarks.harness.bench import Bench
from benchmarks.harness.report import Figure, latency
from benchmarks.harness.timing import timed
from benchmarks.systems import COMMAND, Runner, expect
from benchmarks.systems.engine import Docker
from benchmarks.systems.sdk import ASYNC, COMMAND_LINE, Dsec

MEASURE = "Create to first output"


def first_output(bench: Bench, create: Callable[[], Runner]) -> float:
    """The next sample follows with no pause, so it meets whatever this one's teardown left to do."""
    bench.guard.check()
    start = time.perf_counter()
    box = create()
    expect(box.run(COMMAND))
    seconds = time.perf_counter() - start
    box.stop()
    return seconds


async def _async_samples(bench: Bench, system: Dsec, count: int) -> list[float]:
    samples = []
    async with system.async_client() as client:
        for _ in range(count):
            bench.guard.check()
            start = time.perf_counter()
            async with client.create("python") as sandbox:
                expect((await sandbox.run(COMMAND)).stdout_bytes)
                samples.append(time.perf_counter() - start)
    return samples


def dsec(bench: Bench) -> Iterator[Figure]:
    count = bench.size(1000, 100)
    with bench.dsec() as system:
        yield from latency(MEASURE, system.name, [first_output(bench, system.create) for _ in range(count)])
        yield from latency(MEASURE, ASYNC, uvloop.run(_async_samples(bench, system, count)))
        runs = [timed(lambda: expect(system.cli("run", "python", COMMAND))) for _ in range(bench.size(100, 3))]
        yield from latency(MEASURE, COMMAND_LINE, runs)


def docker(bench: Bench) -> Iterator[Figure]:
    with bench.docker() as usual:
        for system in (usual, Docker(usual.api, networking=False)):
            samples = [first_output(bench, system.create) for _ in range(bench.size(100, 8))]
            yield from latency(MEASURE, system.name, samples)


def bubblewrap(bench: Bench) -> Iterator[Figure]:
    system = bench.bubblewrap
    yield from latency(MEASURE, system.name, [timed(system.cycle) for _ in range(bench.size(1000, 50))])
