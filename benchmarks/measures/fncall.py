"""Function calls, beside starting the same image's interpreter for each with no sandbox at all."""

import os
import subprocess
from collections.abc import Callable, Iterator

from benchmarks.harness import host
from benchmarks.harness.bench import Bench
from benchmarks.harness.guard import ramp
from benchmarks.harness.report import Figure, latency
from benchmarks.harness.timing import repeat, timed
from benchmarks.systems import COMMAND, expect
from benchmarks.systems.sdk import Dsec

CODE = "import json, re, typing\nprint('ok')"
BARE = "A new interpreter, no sandbox"
ONE = "One function call"


def throughput(bench: Bench, name: str, calls: Callable[[int], object], count: int, basis: str) -> Iterator[Figure]:
    for step in ramp(count)[:2]:
        bench.guard.check()
        calls(step)
    bench.settle()
    cpu = host.cpu_seconds()
    seconds = timed(lambda: calls(count))
    yield Figure("Function calls", name, count / seconds, "calls/s", f"n={count:,}, {basis}")
    yield Figure("Host CPU per call", name, (host.cpu_seconds() - cpu) / count * 1000, "ms", "client included")


def _bare(bench: Bench) -> Iterator[Figure]:
    """The image's own loader, libraries and program, with no chroot, so that Python may start it by `vfork`."""
    root = bench.bubblewrap.root
    (libc,) = root.glob("usr/lib/*/libc.so.6")
    loader = next(libc.parent.glob("ld-linux*"))
    argv = [str(loader), "--library-path", str(libc.parent), str(root / "usr/bin/python3"), "-c", CODE]

    def start() -> None:
        expect(subprocess.check_output(argv, env={"LANG": "C.UTF-8", "PYTHONHOME": str(root / "usr")}))

    cores, count = len(os.sched_getaffinity(0)), bench.size(1000, 50)
    at_once = min((cores, 2 * cores), key=lambda choice: timed(lambda: repeat(start, count // 5, choice)))
    yield from throughput(bench, BARE, lambda number: repeat(start, number, at_once), count, f"{at_once} at once")
    yield from latency(ONE, BARE, [timed(start) for _ in range(count // 2)])


def many(system: Dsec, code: str, language: str) -> Callable[[int], None]:
    def calls(count: int) -> None:
        for result in system.client.call_many([code] * count, language=language):
            expect(result.stdout_bytes)

    return calls


def dsec(bench: Bench) -> Iterator[Figure]:
    yield from _bare(bench)
    count = bench.size(10_000, 500)
    with bench.dsec() as system:
        yield from throughput(bench, system.name, many(system, CODE, "python"), count, "call_many")
        samples = [timed(lambda: expect(system.client.call(CODE).stdout_bytes)) for _ in range(count // 5)]
        yield from latency(ONE, system.name, samples)
        writing = many(system, f"{CODE}\nopen('file', 'w').write('x')", "python")
        yield from throughput(bench, "dsec, writing a file", writing, count // 5, "call_many")
        yield from throughput(bench, "dsec, bash", many(system, COMMAND, "bash"), count // 10, "call_many")
