"""`dsec events` and `dsec replay`, on what a real cluster did."""

import asyncio
import codecs
import json
import time
from types import SimpleNamespace

import pytest

import dsec
from dsec import timeline
from dsec.loadgen import Simulation
from dsec_schemas import events, wire


@pytest.fixture(scope="module")
def past(cluster, client, tmp_path_factory):
    """One sandbox was stopped, one idled out, and one waited for the room that `first` held."""
    began = time.time()
    with client.create(job="past", env={"TOKEN": "hunter2"}) as stopped:
        idle = client.create(job="past", idle_timeout=0.5)
        running_at = time.time()
    with Simulation(1, capacity=1, home=cluster.home):
        first = client.create(backend="simulated", job="crowd")
        with pytest.raises(dsec.InfrastructureError, match="waited"):
            client.create(backend="simulated", job="crowd", timeout=1.5)
    next(client.events(sandbox=idle.id, types=["ended"], follow=True))
    export = tmp_path_factory.mktemp("past") / "events.jsonl"
    cluster.cli("events", "--since", began, "--export", export, check=True)
    late = f"{list(client.events(job='crowd', types=['admitted']))[1]['batch']}-0"
    ids = {"stopped": stopped.id, "idle": idle.id, "first": first.id, "late": late}
    return SimpleNamespace(**ids, began=began, running_at=running_at, export=export)


def replay(cluster, *arguments):
    return json.loads(cluster.cli("replay", "--json", *arguments, check=True).stdout)


def test_filters(cluster, client, past):
    def types(**filters):
        return [event["type"] for event in client.events(**filters) if event["type"] != "waiting"]

    assert types(sandbox=past.stopped) == ["admitted", "assigned", "started", "ended"]
    assert types(job="past", types=["Started", "ended"]) == ["started", "started", "ended", "ended"]
    assert types(node=client.info(past.first).node) == ["assigned", "started", "ended"]
    assert types(sandbox=past.stopped, until=past.running_at) == ["admitted", "assigned", "started"]
    assert types(sandbox=past.stopped, since=past.running_at) == ["ended"]
    assert types(since=time.time() + 3600) == []
    lines = cluster.cli("events", "--job", "crowd", "--type", "waiting,closed", "--since", "1h").stdout.splitlines()
    assert "it holds at most 1" in lines[-2] and " closed " in lines[-1]


def test_the_state_at_a_moment(cluster, client, past):
    then = replay(cluster, "--job", "past", "--at", past.running_at, "--all")
    assert then["sandboxes"][0]["id"] == past.stopped and then["sandboxes"][0]["state"] == "running"
    assert replay(cluster, "--job", "past", "--sequence", then["sequence"], "--all") == then

    now = replay(cluster, "--job", "past", "--all")
    assert now == replay(cluster, "--job", "past", "--all", "--file", past.export)
    assert len(now["sandboxes"]) == now["counts"]["ended"] == 2
    for row in now["sandboxes"]:
        info = client.info(row["id"]).model_dump()
        assert row == {name: info[name] for name in row}
    assert ": 4 ended." in cluster.cli("replay", past.export, "--all").stdout


def test_timelines(cluster, past):
    stopped, idle, late = (replay(cluster, one, "--file", past.export) for one in (past.stopped, past.idle, past.late))
    assert stopped["placed"].startswith("Node n0 was chosen: it was the only node; it held ")
    assert stopped["ended"].startswith("It was stopped on request")
    assert idle["ended"] == "Nothing used it for its idle_timeout of 500.0 ms."
    assert late["placed"] is None and late["ended"].startswith("It never started: create waited")
    assert any("it holds at most 1" in cause for cause in late["waits"])
    assert "End:  It never started" in cluster.cli("replay", past.late).stdout


def test_an_export_has_versions_and_no_secrets(past):
    text = past.export.read_text()
    assert "TOKEN" in text and "hunter2" not in text
    assert {json.loads(line)["v"] for line in text.splitlines()} == {1}


def test_an_export_as_windows_saves_it(cluster, past, tmp_path):
    saved = codecs.BOM_UTF8 + past.export.read_bytes().replace(b"\n", b"\r\n\r\n")
    (path := tmp_path / "joined.jsonl").write_bytes(saved * 2)
    assert replay(cluster, "--all", "--file", path) == replay(cluster, "--all", "--file", past.export)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"v": 2}, "format version 2"),
        ({"type": "born"}, "no event has the type"),
        ({"count": 10**12}, "out of range"),
        ({"at": 1e300}, "out of range"),
        ({"sequence": "1"}, "needs a `sequence`"),
    ],
)
def test_a_damaged_export(past, tmp_path, change, message):
    admitted = next(event for event in map(json.loads, past.export.read_text().splitlines()) if "count" in event)
    (path := tmp_path / "bad.jsonl").write_text(json.dumps(admitted | change))
    with pytest.raises(dsec.InvalidRequest, match=f"line 1, .*{message}"):
        list(dsec.history.read_file(path, dsec.history.Selection()))


def test_an_event_of_another_project_is_not_passed_over(cluster, past, tmp_path):
    records = [json.loads(line) for line in past.export.read_text().splitlines()]
    records[-1]["project"] = "Default"
    (path := tmp_path / "edited.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert "names another project" in cluster.cli("replay", path).stderr


def test_mistakes(cluster, client):
    assert "is not a time" in cluster.cli("events", "--since", "yesterday-ish").stderr
    assert "no admission" in cluster.cli("replay", "00ab-0").stderr
    with pytest.raises(dsec.InvalidRequest, match="the types are"):
        list(client.events(types=["stoped"]))
    with pytest.raises(dsec.InvalidRequest):
        list(client.events(node="a.>"))


def test_what_a_replaced_lifecycle_wrote_is_left_out(start_cluster):
    cluster = start_cluster()
    client = cluster.client()
    sandbox = client.create()
    admitted = next(client.events())
    cluster.kill("lifecycle")
    fields = {name: admitted[name] for name in ("project", "batch", "epoch")}
    stale = events.Closed(**fields, ids=[sandbox.id], ending="lost")

    async def write():
        async with await cluster.bus() as bus:
            await bus.jetstream().publish(stale.subject, wire.encode(stale))

    asyncio.run(write())
    assert timeline.tell(client.events(), sandbox.id).state == sandbox.info().state == "running"
