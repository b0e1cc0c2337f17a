"""One short command in a sandbox that is already running, with its output and exit code."""

import time
from collections.abc import Iterator

import uvloop

from benchmarks.harness.bench import Bench
from benchmarks.harness.report import COMMAND_LINE_BASELINE, Figure, latency
from benchmarks.harness.timing import timed
from benchmarks.systems import COMMAND, Box, expect
from benchmarks.systems.sdk import ASYNC, COMMAND_LINE, Dsec

MEASURE = "One command"


def _samples(box: Box, count: int) -> list[float]:
    return [timed(lambda: expect(box.run(COMMAND))) for _ in range(count)]


async def _async_samples(system: Dsec, count: int) -> list[float]:
    samples = []
    async with system.async_client() as client, client.create("python") as sandbox:
        for _ in range(count):
            start = time.perf_counter()
            expect((await sandbox.run(COMMAND)).stdout_bytes)
            samples.append(time.perf_counter() - start)
    return samples


def dsec(bench: Bench) -> Iterator[Figure]:
    count = bench.size(3000, 300)
    with bench.dsec() as system:
        box = system.create()
        yield from latency(MEASURE, system.name, _samples(box, count))
        yield from latency(MEASURE, ASYNC, uvloop.run(_async_samples(system, count)))
        with box.sandbox.shell() as shell:
            runs = [timed(lambda: expect(shell.run(COMMAND).stdout_bytes)) for _ in range(count)]
        yield from latency(MEASURE, "dsec, in a lasting shell", runs)
        runs = [timed(lambda: expect(system.cli("exec", box.sandbox.id, COMMAND))) for _ in range(bench.size(100, 3))]
        yield from latency(MEASURE, COMMAND_LINE, runs)


def docker(bench: Bench) -> Iterator[Figure]:
    with bench.docker() as system:
        box = system.create()
        yield from latency(MEASURE, system.name, _samples(box, bench.size(300, 20)))
        line = ("exec", box.id, "bash", "-c", COMMAND)
        runs = [timed(lambda: expect(system.cli(*line))) for _ in range(bench.size(100, 3))]
        yield from latency(MEASURE, COMMAND_LINE_BASELINE, runs)
