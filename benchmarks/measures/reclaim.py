"""Memory over time with proactive reclaim on and off, and what that costs the tasks.

Each task sets up a server with a heap, makes short bursts of tool calls between long waits, and ends with a test run
that reads the whole heap. Time is scaled down: the waits and the reclaim delay are a tenth of 100 s and of 30 s.
"""

import asyncio
import os
import random
import statistics
import time
from collections.abc import Iterator
from unittest import mock

import uvloop

from benchmarks.harness import host
from benchmarks.harness.bench import Bench
from benchmarks.harness.report import Figure
from benchmarks.systems import COMMAND, expect
from benchmarks.systems.sdk import Dsec

WAIT, RECLAIM_AFTER = 10, 3
SERVER = """
import os, zlib
heap = [os.urandom(1 << 20) for _ in range(64)]
total = sum(map(zlib.crc32, heap))
print(flush=True)
input()
print("ok" if total == sum(map(zlib.crc32, heap)) else "wrong")
"""


async def _run(bench: Bench, system: Dsec) -> tuple[float, float]:
    """The mean of the RAM in use, and of a task's time from start to end."""
    chance, empty, samples = random.Random(0), host.ram(), []

    async def task(delay: float) -> float:
        await asyncio.sleep(delay)
        bench.guard.check()
        start = time.perf_counter()
        async with client.create() as box:
            server = await box.spawn(["python", "-c", SERVER])
            await anext(server.stream())
            for _ in range(bench.size(4, 1)):
                for _ in range(3):
                    expect((await box.run(COMMAND)).stdout_bytes)
                await asyncio.sleep(WAIT)
            await server.write("\n")
            expect((await server.wait()).stdout, "\nok\n")
        return time.perf_counter() - start

    async with system.async_client() as client:
        tasks = asyncio.gather(*(task(chance.uniform(0, WAIT)) for _ in range(bench.size(30, 4))))
        while not (await asyncio.wait([tasks], timeout=0.25))[0]:
            samples.append(host.ram() - empty)
    return statistics.mean(samples), statistics.mean(tasks.result())


def dsec(bench: Bench) -> Iterator[Figure]:
    for name, after in (("dsec", RECLAIM_AFTER), ("dsec, reclaim off", 0)):
        with mock.patch.dict(os.environ, DSEC_RECLAIM_AFTER=str(after)), bench.dsec("--swap", "4GiB") as system:
            memory, seconds = uvloop.run(_run(bench, system))
        yield Figure("Memory over time", name, memory / 2**20, "MiB", "host-wide mean; swap on disk")
        yield Figure("A task's time", name, seconds, "s", "mean, with its waits")
