"""Many idle sandboxes on one node, timed work beside batch work, and more work than fits in memory."""

import asyncio
import os
import random
import statistics
import time
from collections.abc import Iterator
from unittest import mock

import uvloop

import dsec as sdk
from benchmarks.harness import host
from benchmarks.harness.bench import Bench
from benchmarks.harness.guard import Overload, ramp
from benchmarks.harness.report import Figure, latency
from benchmarks.systems import COMMAND, expect
from benchmarks.systems.sdk import Dsec
from dsec_schemas.sandboxes import Qos

RATE = 50
"""Commands a second, at a fixed arrival rate, each to a sandbox picked at random."""

TASK = "import time; start = time.perf_counter(); sum(range(5_000_000)); print(time.perf_counter() - start)"
LOAD = """
import sys, time
duty = float(sys.argv[1])
while True:
    end = time.monotonic() + 0.01 * duty
    while time.monotonic() < end: pass
    time.sleep(0.01 * (1 - duty))
"""


async def _offer(boxes: list[sdk.AsyncSandbox], seconds: int) -> list[float]:
    chance, start = random.Random(0), time.perf_counter()

    async def one(due: float, box: sdk.AsyncSandbox) -> float:
        await asyncio.sleep(due - time.perf_counter())
        expect((await box.run(COMMAND)).stdout_bytes)
        return time.perf_counter() - due

    return await asyncio.gather(*(one(start + 0.1 + n / RATE, chance.choice(boxes)) for n in range(seconds * RATE)))


async def _hold(bench: Bench, system: Dsec, figures: list[Figure]) -> None:
    boxes: list[sdk.AsyncSandbox] = []
    seconds, cut_short = bench.size(20, 2), ""

    async def open_shell(box: sdk.AsyncSandbox) -> None:
        expect((await (await box.shell()).run(COMMAND)).stdout_bytes)

    async def grow(size: int) -> None:
        while len(boxes) < size:
            bench.guard.check()
            boxes.extend(new := await client.create_many(min(50, size - len(boxes)), job="crowd"))
            await asyncio.gather(*map(open_shell, new))
        await asyncio.to_thread(bench.settle)

    async with system.async_client() as client:
        await grow(50)
        figures += latency(f"One command at {RATE} a second", "dsec, 50 sandboxes", await _offer(boxes, seconds))
        try:
            for step in ramp(bench.load(3200, 100)):
                await grow(step)
        except Overload as reason:
            cut_short = f"; stopped by the guard ({reason})"
        name = f"dsec, {len(boxes):,} sandboxes"
        figures += latency(f"One command at {RATE} a second", name, await _offer(boxes, seconds))
        before = host.cpu_seconds()
        await asyncio.sleep(seconds / 2)
        idle = (host.cpu_seconds() - before) / (seconds / 2) * 100
        figures.append(Figure("Host CPU with all idle", name, idle, "% of a core", f"each has a shell{cut_short}"))
        await client.job("crowd").stop()


def _slowdown(bench: Bench, system: Dsec) -> Iterator[Figure]:
    cores, client = len(os.sched_getaffinity(0)), system.client

    def task_time(qos: Qos) -> float:
        with client.create(qos=qos, cpu=cores) as box:
            return statistics.mean(float(box.run(["python", "-Sc", TASK]).stdout) for _ in range(bench.size(40, 3)))

    alone = task_time("latency")
    cases: list[tuple[str, Qos, Qos]] = [("dsec", "latency", "batch"), ("dsec, classes off", "normal", "normal")]
    for percent, loops, duty in ((50, cores, 0.5), (300, 3 * cores, 1)):
        for name, timed_class, load_class in cases:
            for number in range(loops):
                load = client.create(qos=load_class, job=f"load-{number}")
                load.spawn(["python", "-Sc", LOAD, str(duty)])
            slowdown = (task_time(timed_class) / alone - 1) * 100
            for number in range(loops):
                client.job(f"load-{number}").stop()
            yield Figure(f"Slowdown of timed work, load at {percent}%", name, slowdown, "%", "mean of a CPU task")


async def _overfill(bench: Bench, system: Dsec, count: int, mebibytes: int) -> float:
    """The percentage that finish. Any other end than success or our own failure stops the benchmark."""
    task = ["python", "-Sc", f"import time; x = b'x' * ({mebibytes} << 20); time.sleep(2); print('ok')"]

    async def one() -> bool:
        async with client.create(memory="256MiB") as box:
            bench.guard.check()
            try:
                expect((await box.run(task)).stdout_bytes)
            except sdk.InfrastructureError:
                return False
            return True

    async with system.async_client() as client:
        return sum(await asyncio.gather(*(one() for _ in range(count)))) / count * 100


def dsec(bench: Bench) -> Iterator[Figure]:
    figures: list[Figure] = []
    with bench.dsec() as system:
        yield from _slowdown(bench, system)
        uvloop.run(_hold(bench, system, figures))
    yield from figures
    count, each = bench.size(500, 100), 12
    with mock.patch.dict(os.environ, DSEC_NODE_MEMORY=f"{count * each // 2}MiB"), bench.dsec() as system:
        finished = uvloop.run(_overfill(bench, system, count, each))
    yield Figure("Finished, of work twice the memory budget", "dsec", finished, "%", f"{count} x {each} MiB, no swap")
