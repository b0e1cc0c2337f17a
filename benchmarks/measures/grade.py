"""What a sealed grade adds to its own command, beside a create, taking turns."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness.bench import Bench
from benchmarks.harness.report import Figure, latency
from benchmarks.harness.timing import percentile, timed
from benchmarks.measures.create import first_output
from benchmarks.systems import expect

TESTS = "cat /repo/5.py /hidden/report.xml >/dev/null && cp /hidden/report.xml /tmp"
WORK = "mkdir /repo; for n in $(seq 20); do seq 2000 >/repo/$n.py; done; touch /tmp/scratch"


def dsec(bench: Bench) -> Iterator[Figure]:
    added, creates = [], []
    with bench.dsec() as system, tempfile.TemporaryDirectory() as hidden:
        Path(hidden, "report.xml").write_text('<testsuite><testcase classname="a" name="b"/></testsuite>')
        system.client.images.add(hidden, "hidden", at="/hidden")
        with system.client.create() as agent, system.client.create(layers=["hidden"]) as plain:
            for sandbox in (agent, plain):
                sandbox.run(WORK)

            def grade() -> None:
                expect(agent.grade(TESTS, keep=["/repo"], layers=["hidden"], junit="/tmp/report.xml").passed, True)

            for _ in range(bench.size(200, 5)):
                tests = timed(lambda: expect(plain.run(TESTS).exit_code, 0))
                added.append(timed(grade) - tests)
                time.sleep(0.02)  # so that the grader's teardown does not slow the create that it is compared with
                creates.append(first_output(bench, system.create))
    yield from latency("Time that a grade adds to its tests", "dsec", added)
    create = percentile(creates, 50)
    basis = f"20 changed files, a hidden layer, a report; create to first output {create * 1000:.1f} ms"
    yield Figure("The same, counted in creates", "dsec", percentile(added, 50) / create, "creates", basis)
