"""100,000 cycles of create, run and stop on one cluster: whether any fails, and whether anything piles up."""

import os
import sys
import time
from collections.abc import Iterator
from unittest import mock

from benchmarks.harness.bench import Bench
from benchmarks.harness.footprint import Footprint
from benchmarks.harness.report import Figure, number
from benchmarks.measures.cycles import in_tasks

PARTS, AT_ONCE = 10, 16
KEPT = {"DSEC_HISTORY": "60", "DSEC_ENDED_SECONDS": "30", "DSEC_TRAJECTORY_SIZE": "4MiB"}
"""By default all of a run is history that is still kept. With these, forgetting keeps pace from the first part on."""
REST = 5
"""Seconds in which a keeper lets go of the spare disks that a burst left."""


def dsec(bench: Bench) -> Iterator[Figure]:
    """A failed cycle or a wrong answer ends the measure."""
    part, readings = bench.load(100_000, 200) // PARTS, []
    with mock.patch.dict(os.environ, KEPT), bench.dsec() as system:
        footprint, cycles = Footprint(system), in_tasks(bench, system)
        for _ in range(bench.size(PARTS, 2)):
            cycles(part, AT_ONCE)
            time.sleep(REST)
            readings.append(footprint.holdings())
            print(f"{part * len(readings):,} cycles: {readings[-1]}", file=sys.stderr)
    for what in readings[0]:
        series = [reading[what] for reading in readings]
        basis = f"after each {part:,}: {', '.join(map(number, series))}"
        unit = "MiB" if what.startswith("memory") else what
        yield Figure(f"The platform's {what} after {part * len(series):,} cycles", system.name, series[-1], unit, basis)
