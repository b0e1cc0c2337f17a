"""Each seed is a schedule of faults under load. `DSEC_FAULT_SEEDS=0-99` chooses others than the short run's."""

import contextlib
import dataclasses
import json
import os
import shutil
import tempfile
import time
from pathlib import Path

import pytest

from tests.conftest import temporary
from tests.faults import leaks, schedule, workload
from tests.faults.checker import Checker
from tests.faults.hosts import NODES, QUOTA, Hosts

SHORT_RUN = "1,2"


def seeds():
    spans = [part.split("-") for part in os.environ.get("DSEC_FAULT_SEEDS", SHORT_RUN).split(",")]
    return [seed for span in spans for seed in range(int(span[0]), int(span[-1]) + 1)]


class Bench:
    """One cluster serves seed after seed. One that has failed is replaced, so that no seed pays for another."""

    def __init__(self, session):
        self._session, self._stack = session, contextlib.ExitStack()
        self.hosts, self._position = None, 0

    def _open(self):
        def new_cluster(*args, **options):
            return self._stack.enter_context(temporary(self._session, args, **options))

        directory = Path(self._stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
        self.hosts, self._position = Hosts(self._stack, new_cluster, directory), 0

    def close(self):
        hosts, self.hosts = self.hosts, None
        self._stack.close()
        assert not hosts or not [one for node in NODES for one in leaks.of_stopped_node(hosts, node)]

    def _left_over(self):
        deadline = time.monotonic() + 30
        while True:
            found = [f"{one} is not ready" for one in self.hosts.unready()]
            found = found or [one for node in NODES for one in leaks.of_idle_node(self.hosts, node)]
            if not found or time.monotonic() > deadline:
                return found
            time.sleep(0.25)

    def play(self, seed, lanes, run):
        if not self.hosts:
            self._open()
        self.hosts.run(workload.play(self.hosts, run, f"seed{seed}", lanes, self._position))
        self._position = run.events[-1]["sequence"]
        run.leaks = self._left_over()

    def keep_evidence(self, seed, run):
        kept = Path(tempfile.mkdtemp(prefix=f"dsec-seed{seed}-", dir="/var/tmp"))
        (kept / "run.json").write_text(json.dumps(dataclasses.asdict(run), indent=1))
        (kept / "events.jsonl").write_text("".join(f"{json.dumps(event)}\n" for event in run.events))
        for name, cluster in self.hosts.homes.items() if self.hosts else ():
            shutil.copytree(cluster.home / "logs", kept / name)
        return kept


@pytest.fixture(scope="module")
def bench(request):
    with contextlib.closing(Bench(request.session)) as opened:
        yield opened


def summary(run):
    commands = [call for call in run.calls if call.verb == "run"]
    lost = sum(ending == "lost" for ending in run.endings.values())
    longest = max((call.ended - call.began for call in commands), default=0)
    faults = ", ".join(map(str, sorted(run.faults, key=lambda fault: fault.at)))
    return f"{len(run.endings)} sandboxes, {lost} lost, {len(commands)} commands, the longest {longest:.0f} s; {faults}"


@pytest.mark.parametrize("seed", seeds())
def test_seed(bench, seed, request):
    lanes = schedule.lanes(seed)
    run = workload.Run(QUOTA, [fault for lane in lanes for fault in lane])
    try:
        bench.play(seed, lanes, run)
        findings = Checker(run).findings()
        if findings:
            pytest.fail("\n".join(findings), pytrace=False)
        assert any(call.verb == "run" and not call.error for call in run.calls)
    except BaseException:
        print(f"The evidence is in {bench.keep_evidence(seed, run)}")
        bench.close()
        raise
    finally:
        request.node.user_properties.append(("summary", summary(run)))
