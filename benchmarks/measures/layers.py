"""Create to first output on layers, or combinations of layers, that the node has not run before.

The command reads a file from each layer. Docker cannot combine layers without building an image, so it has no row.
"""

import itertools
import os
import random
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.harness.bench import Bench
from benchmarks.harness.report import Figure, latency
from benchmarks.systems import expect
from benchmarks.systems.sdk import Dsec

FILES, FILE_SIZE = 100, 10_000


def _add_layer(system: Dsec) -> str:
    """Random, so that no earlier run has left any of it in a cache."""
    name = f"bench-{os.urandom(6).hex()}"
    with tempfile.TemporaryDirectory() as directory:
        for number in range(FILES):
            Path(directory, str(number)).write_bytes(os.urandom(FILE_SIZE))
        Path(directory, "name").write_text(name)
        system.client.images.add(directory, name, at=f"/opt/{name}")
    return name


def _first_output(bench: Bench, system: Dsec, layers: Sequence[str]) -> float:
    bench.guard.check()
    start = time.perf_counter()
    box = system.create(*layers)
    expect(box.run(" ".join(["cat", *(f"/opt/{name}/name" for name in layers)])), "".join(layers).encode())
    seconds = time.perf_counter() - start
    box.stop()
    return seconds


def dsec(bench: Bench) -> Iterator[Figure]:
    with bench.dsec() as system:
        layers = [_add_layer(system) for _ in range(bench.size(100, 8))]
        bench.settle()
        samples = [_first_output(bench, system, [name]) for name in layers]
        yield from latency("Create to first output, with a layer never used", system.name, samples)
        combinations = random.Random(0).sample(list(itertools.combinations(layers, 3)), bench.size(1000, 50))
        samples = [_first_output(bench, system, combination) for combination in combinations]
        yield from latency("Create to first output, with a new combination of 3 layers", system.name, samples)
