"""From asking for a sandbox to holding its first command's output, one at a time."""

import statistics
import time
from collections.abc import Callable, Iterator

import uvloop

from benchmarks.harness.bench import Bench
from benchmarks.harness.report import COMMAND_LINE_BASELINE, Figure, latency
from benchmarks.harness.timing import timed
from benchmarks.systems import COMMAND, Runner, expect
from benchmarks.systems.engine import IMAGE, Docker
from benchmarks.systems.sdk import ASYNC, COMMAND_LINE, Dsec

MEASURE = "Create to first output"
STAGES = (
    "stored and admitted",
    "image resolved and node chosen",
    "container built",
    "caller told",
    "command sent",
    "command run",
    "step logged and answered",
)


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


def _stages(system: Dsec, count: int) -> Iterator[Figure]:
    """Where the time goes, by the times in the event log and the trajectory."""
    client, samples = system.client, []
    for _ in range(count):
        asked = time.time()
        with client.create("python", job="stages") as sandbox:
            created = time.time()
            expect(sandbox.run(COMMAND).stdout_bytes)
            samples.append((sandbox, asked, created, time.time()))
    logged = {(event["batch"], event["type"]): event["at"] for event in client.events(job="stages")}
    moments = []
    for sandbox, asked, created, answered in samples:
        batch, (step,) = sandbox.id.rpartition("-")[0], sandbox.trajectory()
        events = [logged[batch, kind] for kind in ("admitted", "assigned", "started")]
        moments.append([asked, *events, created, step.started_at, step.ended_at, answered])
    for number, stage in enumerate(STAGES):
        median = statistics.median(times[number + 1] - times[number] for times in moments)
        yield Figure(f"{MEASURE}: {stage}", system.name, median * 1000, "ms", f"p50, n={count:,}")


def dsec(bench: Bench) -> Iterator[Figure]:
    count = bench.size(1000, 100)
    with bench.dsec() as system:
        yield from latency(MEASURE, system.name, [first_output(bench, system.create) for _ in range(count)])
        yield from _stages(system, count // 5)
        yield from latency(MEASURE, ASYNC, uvloop.run(_async_samples(bench, system, count)))
        runs = [timed(lambda: expect(system.cli("run", "python", COMMAND))) for _ in range(bench.size(100, 3))]
        yield from latency(MEASURE, COMMAND_LINE, runs)


def docker(bench: Bench) -> Iterator[Figure]:
    with bench.docker() as usual:
        for system in (usual, Docker(usual.api, networking=False)):
            samples = [first_output(bench, system.create) for _ in range(bench.size(100, 8))]
            yield from latency(MEASURE, system.name, samples)
        line = ("run", "--rm", "--network", "none", IMAGE, "bash", "-c", COMMAND)
        runs = [timed(lambda: expect(usual.cli(*line))) for _ in range(bench.size(50, 3))]
        yield from latency(MEASURE, COMMAND_LINE_BASELINE, runs)


def bubblewrap(bench: Bench) -> Iterator[Figure]:
    system = bench.bubblewrap
    yield from latency(MEASURE, system.name, [timed(system.cycle) for _ in range(bench.size(1000, 50))])
