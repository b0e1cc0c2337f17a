"""From a running parent with 200 MiB of changes to 16 children that have each read a changed file."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from benchmarks.harness.bench import Bench
from benchmarks.harness.report import Figure
from benchmarks.harness.timing import percentile
from benchmarks.systems import Box, expect
from benchmarks.systems.engine import Container
from benchmarks.systems.sdk import Sandbox

CHILDREN = 16
CHANGE = "mkdir /changes; cd /changes; head -c 200M /dev/urandom | split -b 100K -a 4 -d; echo ok >ok"
"""2,048 files, which is about what installing a few packages leaves."""


def _sample(bench: Bench, parent: Box, fork: Callable[[ThreadPoolExecutor], Sequence[Box]]) -> float:
    bench.guard.check()
    parent.run(CHANGE)
    bench.settle()
    with ThreadPoolExecutor(CHILDREN) as pool:
        start = time.perf_counter()
        children = fork(pool)
        outputs = list(pool.map(lambda child: child.run("cat /changes/ok"), children))
        seconds = time.perf_counter() - start
        expect(outputs, [b"ok\n"] * CHILDREN)
        expect(children[-1].run("cat /changes/* | cksum"), parent.run("cat /changes/* | cksum"))
        list(pool.map(lambda box: box.stop(), [parent, *children]))
    return seconds


def _figure(system: str, samples: list[float]) -> Figure:
    basis = f"200 MiB of changes in 2,048 files; median of {len(samples)}"
    return Figure(f"Fork {CHILDREN}, to first output", system, percentile(samples, 50) * 1000, "ms", basis)


def dsec(bench: Bench) -> Iterator[Figure]:
    with bench.dsec() as system:

        def sample() -> float:
            parent = system.create()
            return _sample(bench, parent, lambda _: [Sandbox(child) for child in parent.sandbox.fork(CHILDREN)])

        yield _figure(system.name, [sample() for _ in range(bench.size(7, 3))])


def docker(bench: Bench) -> Iterator[Figure]:
    """`docker commit`, and then 16 runs at once."""
    with bench.docker() as system:
        api, images = system.api, []

        def run(image: str) -> Container:
            network = api.create_host_config(network_mode="none")
            api.start(created := api.create_container(image, ["sleep", "infinity"], host_config=network)["Id"])
            return Container(api, created)

        def sample() -> float:
            parent = system.create()

            def fork(pool: ThreadPoolExecutor) -> list[Container]:
                images.append(api.commit(parent.id)["Id"])
                return list(pool.map(run, images[-1:] * CHILDREN))

            seconds = _sample(bench, parent, fork)
            api.remove_image(images.pop())
            return seconds

        yield _figure(system.name, [sample() for _ in range(bench.size(3, 1))])
