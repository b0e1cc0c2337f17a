"""Host memory per idle sandbox, counted from before the platform started. Each sandbox has run one command.

The first figure is all that the host holds outside its page cache: the platform, the client, and the kernel's
objects too. The page cache can be given back at any time, so it is a figure of its own.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from benchmarks.harness import host
from benchmarks.harness.bench import Bench
from benchmarks.harness.guard import Overload, ramp
from benchmarks.harness.report import Figure
from benchmarks.harness.timing import repeat
from benchmarks.systems import COMMAND, Box, System, expect

MIB = 2**20


def _reading(bench: Bench) -> host.Memory:
    os.sync()
    bench.settle()
    return host.memory()


def _fill(bench: Bench, start: Callable[[], AbstractContextManager[System]], target: int) -> Iterator[Figure]:
    boxes: list[Box] = []
    bare = _reading(bench)
    with start() as system:

        def add() -> None:
            bench.guard.check()
            boxes.append(box := system.create())
            expect(box.run(COMMAND))

        empty, cut_short = _reading(bench), ""
        try:
            for step in ramp(target):
                repeat(add, step - len(boxes), 4)
                bench.settle()
        except Overload as reason:
            if not boxes:
                raise
            cut_short = f"; stopped by the guard ({reason})"
        full, count = _reading(bench), len(boxes)
        for box in boxes[:: max(count // 20, 1)]:  # a sandbox that had ended would cost nothing
            expect(box.run(COMMAND))
        repeat(lambda: boxes.pop().stop(), count, 4)
    for measure, size in (
        ("Memory per idle sandbox, platform included", (full.used - bare.used) / count),
        ("Memory for each further sandbox", (full.used - empty.used) / count),
        ("Page cache for each further sandbox", (full.cache - empty.cache) / count),
    ):
        yield Figure(measure, system.name, size / MIB, "MiB", f"{count:,} at once{cut_short}")
    yield Figure("Memory of the platform alone", system.name, (empty.used - bare.used) / MIB, "MiB", "no sandbox")


def dsec(bench: Bench) -> Iterator[Figure]:
    return _fill(bench, bench.dsec, bench.load(2000, 100))


def docker(bench: Bench) -> Iterator[Figure]:
    return _fill(bench, bench.docker, bench.size(300, 15))
