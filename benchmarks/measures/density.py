"""Many idle sandboxes on one node, timed work beside batch work, and more work than fits in memory."""

import asyncio
import os
import random
import statistics
import sys
import time
from collections.abc import Iterator
from unittest import mock

import uvloop

import dsec as sdk
from benchmarks.harness import host
from benchmarks.harness.bench import Bench
from benchmarks.harness.footprint import Footprint
from benchmarks.harness.guard import Overload, ramp
from benchmarks.harness.report import Figure, latency
from benchmarks.systems import COMMAND, expect
from benchmarks.systems.sdk import Dsec
from dsec.loadgen.guard import host_usage
from dsec_schemas.sandboxes import Qos

RATE = 50
"""Commands a second, at a fixed arrival rate, each to a sandbox picked at random."""

SET_UP = f"mkdir /work && cd /work && echo ok >answer && {COMMAND}"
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
    shells: list[sdk.AsyncShell] = []
    seconds, cut_short, footprint = bench.size(20, 2), "", Footprint(system)

    async def set_up(box: sdk.AsyncSandbox) -> None:
        shells.append(shell := await box.shell())
        expect((await shell.run(SET_UP)).stdout_bytes)

    async def grow(size: int) -> None:
        start, added = time.perf_counter(), size - len(boxes)
        while len(boxes) < size:
            bench.guard.check()
            boxes.extend(new := await client.create_many(min(50, size - len(boxes)), job="crowd"))
            await asyncio.gather(*map(set_up, new))
        each = (time.perf_counter() - start) / added * 1000
        figures.append(
            Figure("Creating a sandbox with its shell", f"dsec, up to {size:,}", each, "ms", "in batches of 50")
        )
        await asyncio.to_thread(bench.settle, 2)
        print(f"{size:,} sandboxes; {', '.join(map(str, host_usage()))}", file=sys.stderr)

    async with system.async_client() as client:
        await grow(50)
        figures += latency(f"One command at {RATE} a second", "dsec, 50 sandboxes", await _offer(boxes, seconds))
        try:
            for step in ramp(bench.load(6400, 100)):
                await grow(step)
        except Overload as reason:
            cut_short = f"; stopped by the guard ({reason})"
        name = f"dsec, {len(boxes):,} sandboxes"
        figures += latency(f"One command at {RATE} a second", name, await _offer(boxes, seconds))
        meters = {"Platform CPU with all idle": footprint.cpu_seconds, "Host CPU with all idle": host.cpu_seconds}
        before = {measure: meter() for measure, meter in meters.items()}
        await asyncio.sleep(seconds)
        for measure, meter in meters.items():
            figures.append(Figure(measure, name, (meter() - before[measure]) / seconds * 100, "% of a core", ""))
        for shell in shells:  # only a shell that has kept its directory finds the file
            expect((await shell.run("cat answer")).stdout_bytes)
        figures.append(Figure("Live containers", "dsec", len(shells), "with a shell", f"each answered{cut_short}"))
        job = client.job("crowd")
        for measure, call in (
            ("Listing", client.list),
            ("Surveying", client.top),
            ("Pausing", job.pause),
            ("Stopping", job.stop),
        ):
            start = time.perf_counter()
            await call()
            figures.append(Figure(f"{measure} all", name, time.perf_counter() - start, "s", "once"))


def _slowdown(bench: Bench, system: Dsec) -> Iterator[Figure]:
    """The load runs and is paused in turns, because the host's own speed drifts by more than the effect."""
    cores, client = len(os.sched_getaffinity(0)), system.client
    cases: list[tuple[str, Qos, Qos]] = [("dsec", "latency", "batch"), ("dsec, classes off", "normal", "normal")]
    for percent, loops, duty in ((50, cores, 0.5), (300, 3 * cores, 1)):
        for name, timed_class, load_class in cases:
            loads = [client.create(qos=load_class, job=f"load-{number}") for number in range(loops)]
            for load in loads:
                load.spawn(["python", "-Sc", LOAD, str(duty)])
            loaded: list[float] = []
            alone: list[float] = []
            with client.create(qos=timed_class, cpu=cores) as box:
                for _ in range(bench.size(20, 1)):
                    for times, switch in ((alone, sdk.Sandbox.pause), (loaded, sdk.Sandbox.resume)):
                        for load in loads:
                            switch(load)
                        times += [float(box.run(["python", "-Sc", TASK]).stdout) for _ in range(4)]
            for load in loads:
                load.stop()
            slowdown = (statistics.mean(loaded) / statistics.mean(alone) - 1) * 100
            yield Figure(f"Slowdown of timed work, load at {percent}%", name, slowdown, "%", f"mean of {len(alone)}")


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
    with bench.dsec() as system:
        yield from _slowdown(bench, system)
    count, each = bench.size(500, 100), 12
    with mock.patch.dict(os.environ, DSEC_NODE_MEMORY=f"{count * each // 2}MiB"), bench.dsec() as system:
        finished = uvloop.run(_overfill(bench, system, count, each))
    yield Figure("Finished, of work twice the memory budget", "dsec", finished, "%", f"{count} x {each} MiB, no swap")
    figures: list[Figure] = []
    with bench.dsec("--swap", "4GiB") as system:
        uvloop.run(_hold(bench, system, figures))
        yield from figures
