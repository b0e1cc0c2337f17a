"""Pausing: the memory that it frees, the way back, and a whole job at once."""

import sys
import time
from collections.abc import Iterator

from benchmarks.harness import host, zram
from benchmarks.harness.bench import Bench
from benchmarks.harness.guard import ramp
from benchmarks.harness.report import Figure, latency
from benchmarks.harness.timing import timed
from benchmarks.measures.create import first_output
from benchmarks.systems import COMMAND, expect
from benchmarks.systems.sdk import Dsec

MIB = 2**20
HEAP = 200 * MIB
HOLD_A_HEAP = f"""
import random
def resident():
    return int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0]) * 1024
rows, empty = [], resident()
while resident() - empty < {HEAP}:
    rows += [
        dict(id=len(rows) + n, name=random.randbytes(12).hex(), scores=[random.random() for _ in range(4)])
        for n in range(2000)
    ]
total = sum(row["scores"][0] for row in rows)
print(flush=True)
input()
assert total == sum(row["scores"][0] for row in rows)
print("ok")
"""


def _ram(bench: Bench) -> int:
    bench.settle()
    return host.ram()


def _freed(bench: Bench, system: Dsec, where: str, count: int) -> Iterator[Figure]:
    job, empty, processes = system.client.job("heaps"), _ram(bench), []
    for sandbox in system.client.create_many(count, job=job.name):
        bench.guard.check()
        processes.append(sandbox.spawn(["python3", "-c", HOLD_A_HEAP]))
        next(processes[-1].stream())
    full, start = _ram(bench), time.perf_counter()
    reported, seconds = job.pause(), time.perf_counter() - start
    share, basis = (full - _ram(bench)) / (full - empty), f"{count} with {HEAP // MIB} MiB of Python objects each"
    sizes = f"the host's use had grown by {(full - empty) / MIB:,.0f} MiB, and pause reported {reported / MIB:,.0f} MiB"
    yield Figure("Memory freed by a pause", f"dsec, {where}", share * 100, "%", f"{basis}; {sizes}")
    yield Figure("Pause, for each such sandbox", f"dsec, {where}", seconds / count * 1000, "ms", basis)
    start = time.perf_counter()
    for process in processes:
        process.write("\n")
        expect(process.wait().stdout, "\nok\n")
    each = (time.perf_counter() - start) / count
    yield Figure("Resume and read the whole heap", f"dsec, {where}", each * 1000, "ms", basis)
    job.stop()


def _resume(bench: Bench, system: Dsec) -> Iterator[Figure]:
    creates, resumes = [], []
    for _ in range(bench.size(300, 40)):
        creates.append(first_output(bench, system.create))
        box = system.create()
        expect(box.run(COMMAND))
        box.sandbox.pause()
        start = time.perf_counter()
        expect(box.run(COMMAND))
        resumes.append(time.perf_counter() - start)
        box.stop()
    yield from latency("To first output", "dsec, resuming an idle sandbox", resumes)
    yield from latency("To first output", "dsec, creating one", creates)


def _job(bench: Bench, system: Dsec) -> Iterator[Figure]:
    client, job, count, creating = system.client, system.client.job("many"), 0, 0.0
    for step in ramp(bench.load(1000, 100)):
        bench.guard.check()
        start = time.perf_counter()
        count += len(client.create_many(step - count, job=job.name))
        creating += time.perf_counter() - start
    for sandbox in client.list(job=job.name):
        expect(sandbox.run(COMMAND).stdout_bytes)
    bench.settle()
    yield Figure("A whole job", "dsec, create", creating, "s", f"{count:,} sandboxes")
    for act, state in ((job.pause, "paused"), (job.resume, "running")):
        yield Figure("A whole job", f"dsec, {act.__name__}", timed(act), "s", f"{count:,} that have each run a command")
        expect([info.state for info in client.list_info(job=job.name)], [state] * count)
    job.stop()


def dsec(bench: Bench) -> Iterator[Figure]:
    count = bench.size(10, 2)
    swap = 2 * count * HEAP
    with bench.dsec("--swap", str(swap)) as system:
        yield from _freed(bench, system, "swap on disk", count)
        yield from _resume(bench, system)
        yield from _job(bench, system)
    try:
        with zram.zram_swap(swap) as compression, bench.dsec() as system:
            yield from _freed(bench, system, f"zram ({compression})", count)
    except zram.Unavailable as reason:
        print(f"zram is not measured: {reason}", file=sys.stderr)
