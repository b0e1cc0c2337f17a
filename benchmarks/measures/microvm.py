"""What templates and DAX give a microVM, against the same guest without them.

Each start is on an image of its own that no VM has run: the files of `python` and one more, as a new layer.
For memory, each guest reads every file under /usr. The figure is all that the host holds, its page cache and
the template included, beyond what it held with no VM.
"""

import contextlib
import io
import os
import shutil
import tarfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from benchmarks.harness import host
from benchmarks.harness.bench import Bench
from benchmarks.harness.report import Figure
from benchmarks.harness.timing import percentile
from benchmarks.systems import expect
from benchmarks.systems.sdk import Dsec

READ = "set -o pipefail; find /usr -type f -exec cat {} + >/dev/null"
REPORTING_DELAY = 5
"""A guest hands back its free pages a few seconds after it has freed them."""


@contextlib.contextmanager
def _cluster(bench: Bench, **settings: str) -> Iterator[Dsec]:
    with mock.patch.dict(os.environ, settings), bench.dsec() as system:
        yield system


def _new_image(system: Dsec, python: Path) -> str:
    name, copy = f"bench-{os.urandom(6).hex()}", python.with_name("new-image.tar")
    shutil.copy(python, copy)
    with tarfile.open(copy, "a") as archive:
        member = tarfile.TarInfo("name")
        member.size = len(name)
        archive.addfile(member, io.BytesIO(name.encode()))
    system.client.images.add(copy, name)
    copy.unlink()
    return name


def _first_output(bench: Bench, system: Dsec, python: Path) -> float:
    name = _new_image(system, python)
    bench.settle()
    start = time.perf_counter()
    with system.client.create(name, backend="microvm") as sandbox:
        expect(sandbox.run("cat /name").stdout, name)
        seconds = time.perf_counter() - start
    system.client.images.remove(name)
    return seconds


def _held(bench: Bench) -> int:
    os.sync()
    bench.settle()
    return sum(host.memory())


def _memory(bench: Bench, system: Dsec, count: int) -> float:
    before = _held(bench)
    with contextlib.ExitStack() as stack:
        sandboxes = []
        for _ in range(count):
            bench.guard.check()
            sandboxes.append(stack.enter_context(system.client.create("python", backend="microvm")))
            expect(sandboxes[-1].run(READ).exit_code, 0)
        time.sleep(REPORTING_DELAY)
        after = _held(bench)
        for sandbox in sandboxes:
            expect(sandbox.run("true").exit_code, 0)
    return (after - before) / 2**20


def dsec(bench: Bench) -> Iterator[Figure]:
    python, samples, count = bench.image_tar, bench.size(7, 2), bench.size(16, 2)
    for name, templates in (("dsec", "1"), ("dsec, cold boot", "0")):
        with _cluster(bench, DSEC_VM_TEMPLATES=templates) as system:
            system.client.create("python", backend="microvm").stop()  # the first builds the payload and the template
            seconds = [_first_output(bench, system, python) for _ in range(samples)]
        median = percentile(seconds, 50) * 1000
        yield Figure("microVM: create to first output on a new image, p50", name, median, "ms", f"n={samples}")
    for name, shared in (("dsec", "1"), ("dsec, private memory and virtio-blk", "0")):
        with _cluster(bench, DSEC_VM_TEMPLATES=shared, DSEC_VM_DAX=shared) as system:
            size = _memory(bench, system, count)
        yield Figure("microVM: host memory of guests that read the same layers", name, size, "MiB", f"{count} at once")
