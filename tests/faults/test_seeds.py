"""Each seed is a schedule of faults under load. `DSEC_FAULT_SEEDS=0-99` chooses others than the short run's."""

import asyncio
import contextlib
import dataclasses
import json
import os
import shutil
import tempfile
import time
from pathlib import Path

import pytest

import dsec
from tests.conftest import temporary
from tests.faults import leaks, schedule, workload
from tests.faults.checker import Checker
from tests.faults.hosts import ADDRESSES, NODE_TIMEOUT, NODES, QUOTA, Hosts

SHORT_RUN = "13,17"


def seeds():
    spans = [part.split("-") for part in os.environ.get("DSEC_FAULT_SEEDS", SHORT_RUN).split(",")]
    return [seed for span in spans for seed in range(int(span[0]), int(span[-1]) + 1)]


class Bench:
    """One cluster serves seed after seed. One that has failed is replaced, so that no seed pays for another."""

    def __init__(self, session):
        self._session, self._stack = session, contextlib.ExitStack()
        self.hosts = None

    def open(self):
        def new_cluster(*args, **options):
            return self._stack.enter_context(temporary(self._session, args, **options))

        if not self.hosts:
            directory = Path(self._stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
            self.hosts = Hosts(self._stack, new_cluster, directory)
        return self.hosts

    def close(self):
        hosts, self.hosts = self.hosts, None
        self._stack.close()
        assert not hosts or not [one for node in NODES for one in leaks.of_stopped_node(hosts, node)]

    def left_over(self):
        deadline = time.monotonic() + 30
        while True:
            found = [f"{one} is not ready" for one in self.hosts.unready()]
            found = found or [one for node in NODES for one in leaks.of_idle_node(self.hosts, node)]
            if not found or time.monotonic() > deadline:
                return found
            time.sleep(0.25)

    def play(self, seed, lanes, run):
        hosts = self.open()
        hosts.run(workload.play(hosts, run, f"seed{seed}-{time.time_ns()}", lanes))
        run.leaks = self.left_over()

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
    moves = sum(event["type"] == "moved" for event in run.events)
    faults = ", ".join(map(str, sorted(run.faults, key=lambda fault: fault.at)))
    sandboxes = f"{len(run.endings)} sandboxes, {lost} lost, {moves} moves"
    return f"{sandboxes}, {len(commands)} commands, the longest {longest:.0f} s; {faults}"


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


def test_a_node_that_is_cut_off_frees_its_quota_in_time_and_clears_up_when_it_returns(bench):
    async def story():
        async with hosts.client() as client:
            sandboxes = await client.create_many(QUOTA, "busybox")
            node = (await sandboxes[0].info()).node
            doomed = [one for one in sandboxes if one.id in hosts.sandboxes(node)]
            seen = " ".join(leaks.of_idle_node(hosts, node))
            assert all(sign in seen for sign in (f"/{doomed[0].id}", "process", "mounted disks"))
            await doomed[0].spawn("sleep 1000")
            with hosts.cut(node, ADDRESSES.keys() - {node}):
                began = time.time()
                running = asyncio.create_task(doomed[0].run("sleep 1"))
                assert hosts.sandboxes(node, working=True) == [doomed[0].id]
                heirs = await client.create_many(len(doomed), "busybox")
                assert (await client.info(doomed[0].id)).ended_at - began < 2 * NODE_TIMEOUT
                assert sorted(hosts.sandboxes(node)) == sorted(one.id for one in doomed)
                with pytest.raises(dsec.SandboxLost, match="silent"):
                    await running
            while hosts.sandboxes(node):
                await asyncio.sleep(0.1)
            for one in [*sandboxes, *heirs]:
                with pytest.raises(dsec.SandboxLost) if one in doomed else contextlib.nullcontext():
                    assert (await one.run("echo kept")).stdout == "kept\n"
                await one.stop()

    hosts = bench.open()
    hosts.run(asyncio.wait_for(story(), 90))
    assert not bench.left_over()
