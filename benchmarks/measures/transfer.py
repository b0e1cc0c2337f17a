"""A large file in and out, and a command's output as a stream."""

import os
import statistics
from collections.abc import Callable, Iterator

from benchmarks.harness.bench import Bench
from benchmarks.harness.report import Figure
from benchmarks.harness.timing import timed
from benchmarks.systems import System, expect


def _rates(bench: Bench, system: System) -> Iterator[Figure]:
    size, rounds = bench.size(256, 32) * 10**6, bench.size(5, 1)
    data, box = os.urandom(size), system.create()
    works: dict[str, Callable[[], None]] = {
        "Write a file": lambda: box.write("/root/data", data),
        "Read a file": lambda: expect(box.read("/root/data") == data, True),
        "Stream output": lambda: expect(box.stream("cat /root/data"), size),
    }
    for measure, work in works.items():
        bench.guard.check()
        seconds = statistics.median(timed(work) for _ in range(rounds))
        yield Figure(measure, system.name, size / seconds / 10**6, "MB/s", f"{size // 10**6} MB, median of {rounds}")
    box.stop()


def dsec(bench: Bench) -> Iterator[Figure]:
    with bench.dsec() as system:
        yield from _rates(bench, system)


def docker(bench: Bench) -> Iterator[Figure]:
    with bench.docker() as system:
        yield from _rates(bench, system)
