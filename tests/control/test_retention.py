"""A cluster that keeps one second of history."""

import asyncio
import json
import signal
import time
from pathlib import Path

import pytest
import zstandard

import dsec
from dsec import history, timeline
from dsec.loadgen import Simulation
from dsec_lifecycle.shelf import unpack
from dsec_schemas import events, streams, wire
from dsec_schemas.checkpoints import Index
from dsec_schemas.state import State
from tests.waiting import eventually

STORED = Path(__file__).parent / "stored/v1"


def kept(cluster, stream):
    async def ask():
        async with await cluster.bus() as bus:
            return (await bus.jetstream().stream_info(stream)).state

    return asyncio.run(ask())


def trim(cluster):
    """Until all that has happened so far has left the log."""
    end = kept(cluster, streams.EVENTS).last_seq
    cluster.client().create(backend="simulated").stop()
    eventually(lambda: kept(cluster, streams.EVENTS).first_seq > end, 30)


def test_what_is_older_than_the_history_lives_on(start_cluster, tmp_path):
    cluster = start_cluster(env={"DSEC_HISTORY": 1})
    client, began = cluster.client(), time.time()
    with Simulation(2, home=cluster.home):
        old = client.create(job="old", key="k", secrets={"TOKEN": "hunter2"}, memory="32MiB")
        assert old.run("head -c 200M /dev/zero | tail").status == "oom"
        many = client.create_many(3000, backend="simulated", job="many")
        many[0].stop()
        with pytest.raises(dsec.InvalidRequest):
            client.create(cpu=4000)
        violations = [violation.kind for violation in old.violations()]
        trim(cluster)
        cluster.kill("lifecycle")
        assert [box.id for box in client.list(job="many")] == [box.id for box in many[1:]]
        assert client.projects.get().used.sandboxes == 3000
        with pytest.raises(dsec.KeyInUse):
            client.create(job="old", key="k")
        assert [violation.kind for violation in old.violations()] == violations == ["limit"]

        # The node has yet to read this order, so it stays.
        trim(cluster)
        cluster.kill("nodeagent", sig=signal.SIGSTOP)
        try:
            asyncio.run(order_a_stop(cluster, old.id))
            order = kept(cluster, streams.EVENTS).last_seq
            client.create(backend="simulated").stop()
            time.sleep(2.5)
            assert kept(cluster, streams.EVENTS).first_seq <= order
        finally:
            cluster.kill("nodeagent", sig=signal.SIGCONT)
        eventually(lambda: client.info(old.id).ending == "stopped")
        trim(cluster)
        assert kept(cluster, streams.REQUESTS).messages <= 2

        export = tmp_path / "export.jsonl"
        eventually(lambda: not cluster.cli("events", "--export", export).returncode)
    assert "hunter2" not in export.read_text()
    state = json.loads(cluster.cli("replay", "--file", export, "--job", "many", "--json", check=True).stdout)
    assert (state["counts"]["running"], state["counts"]["ended"]) == (2999, 1)
    told = timeline.tell(history.read_file(export, history.Selection()), old.id)
    assert (told.state, told.moments[0].kind) == ("ended", "summary") and "n0" in told.placed
    for moment in (("--at", began), ("--sequence", 20)):
        assert "before what the log keeps" in cluster.cli("replay", *moment).stderr
    with pytest.raises(dsec.NotFound, match="expired"):
        list(client.events(after=20))
    assert kept(cluster, streams.CHECKPOINTS).bytes < 200_000


async def order_a_stop(cluster, sandbox_id):
    async with await cluster.bus() as bus:
        orders = await bus.subscribe("dsec.default.event.*.lifecycle.n0.stopping")
        await bus.publish("dsec.default.lifecycle.stop", json.dumps({"id": sandbox_id}).encode())
        await orders.next_msg(20)
        await asyncio.sleep(0.1)


def test_a_stored_checkpoint_and_its_events_open():
    (checkpoint,) = wire.decode(Index, (STORED / "index.json").read_bytes()).checkpoints
    state = State()
    unpack((STORED / "part.json.zst").read_bytes()).restore(state)
    assert {key: box.phase for key, box in state.sandboxes.items()} == {"00ab-0": "running", "00ab-1": "starting"}
    for sequence, line in enumerate((STORED / "events.jsonl").read_bytes().splitlines(), 1):
        if sequence > checkpoint.position:
            state.apply(events.parse(line), sequence)
    first, second = state.sandboxes.values()
    assert (first.phase, first.node, first.violations, first.passed) == ("paused", "n1", ("limit",), True)
    assert (second.ending, second.problem.kind, state.held["default"].sandboxes) == ("lost", "SandboxLost", 1)


def test_a_checkpoint_of_another_version_is_refused():
    with pytest.raises(dsec.InfrastructureError, match="format 2"):
        unpack(zstandard.compress(b'{"v": 2, "project": "p"}'))
