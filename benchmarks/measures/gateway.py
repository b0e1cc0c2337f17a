"""What HTTP adds: E2B's SDK from create to first output, and `/run_code` beside `call_many`."""

import asyncio
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace

import aiohttp
import e2b
import uvloop

from benchmarks.harness.bench import Bench
from benchmarks.harness.report import Figure, latency
from benchmarks.interfaces.gateway import settings
from benchmarks.measures.create import first_output
from benchmarks.measures.fncall import CODE, many, throughput
from benchmarks.systems import expect

MEASURE = "Create to first output, over HTTP"
CALLERS = 256


@dataclass
class Sandbox:
    sandbox: e2b.Sandbox

    def run(self, command: str) -> bytes:
        return self.sandbox.commands.run(command).stdout.encode()

    def stop(self) -> None:
        self.sandbox.kill()


async def _run_code(url: str, count: int) -> None:
    turns = iter(range(count))
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

        async def caller() -> None:
            for _ in turns:
                async with session.post(url, json={"code": CODE, "language": "python"}) as answer:
                    expect((await answer.json())["run_result"]["stdout"].encode())

        await asyncio.gather(*(caller() for _ in range(CALLERS)))


def dsec(bench: Bench) -> Iterator[Figure]:
    with bench.dsec() as system:
        address = settings(system)

        def create() -> Sandbox:
            return Sandbox(e2b.Sandbox.create(**address))

        samples = [first_output(bench, create) for _ in range(3 + bench.size(1000, 100))]
        yield from latency(MEASURE, "dsec, E2B SDK", samples[3:])  # the first ones make the image

        def run_code(number: int) -> None:
            uvloop.run(_run_code(system.env["DSEC_RUN_CODE_URL"], number))

        ways = [
            ("dsec, /run_code", run_code, f"{CALLERS} callers"),
            ("dsec, call_many", many(system, CODE, "python"), "128 at once"),
        ]
        count, rounds = bench.size(4000, 1000), bench.size(5, 1)
        taken = [  # in turns, because the host's speed drifts
            [figure for name, calls, basis in ways for figure in throughput(bench, name, calls, count, basis)]
            for _ in range(rounds)
        ]
        for alike in zip(*taken, strict=True):
            middle = statistics.median(figure.value for figure in alike)
            yield replace(alike[0], value=middle, basis=f"{alike[0].basis}; median of {rounds}")


def docker(bench: Bench) -> Iterator[Figure]:
    with bench.docker() as system:
        samples = [first_output(bench, system.create) for _ in range(bench.size(100, 8))]
        yield from latency(MEASURE, system.name, samples)
