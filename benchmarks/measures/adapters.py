"""What each adapter adds to the SDK's time for a short command."""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import adapter_timing
from benchmarks.harness.bench import Bench
from benchmarks.harness.report import Figure
from benchmarks.harness.timing import percentile
from benchmarks.harness.tools import OFFLINE, harbor_programs

MEASURE = "Cost of an adapter on a command"
ROOT = Path(__file__).parents[2]


def dsec(bench: Bench) -> Iterator[Figure]:
    count = bench.size(2000, 300)
    with bench.dsec() as system:
        env = system.env | OFFLINE | {"MSWEA_GLOBAL_CONFIG_DIR": str(bench.work / "mini-swe-agent")}
        for tool in adapter_timing.TOOLS:
            if not (programs := harbor_programs() if tool == "harbor" else Path(sys.executable).parent):
                print("Harbor is not installed, so it is left out.", file=sys.stderr)
                continue
            command = [str(programs / "python"), "-m", adapter_timing.__name__, tool, str(count)]
            for name, pairs in json.loads(subprocess.check_output(command, env=env, cwd=ROOT)).items():
                adapter, sdk = (percentile(samples, 50) * 1000 for samples in zip(*pairs, strict=True))
                basis = f"p50 {adapter:.2f} ms, against {sdk:.2f} ms; n={count:,}"
                yield Figure(MEASURE, name, (adapter / sdk - 1) * 100, "%", basis)
