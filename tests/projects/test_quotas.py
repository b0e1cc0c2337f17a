import asyncio
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import dsec
from dsec_schemas import subjects
from tests.waiting import eventually


def waiting(client):
    return [info.detail for info in client.list_info() if info.state == "queued" and "quota" in (info.detail or "")]


@pytest.mark.parametrize(
    ("quota", "figures"),
    [
        ({"sandboxes": 3}, "3 of 3 sandboxes in use"),
        ({"cpu": 0.3}, "0.3 of 0.3 cores in use, and it needs 0.1"),
        ({"memory": "200MiB"}, "201,326,592 of 209,715,200 bytes of memory in use"),
    ],
)
def test_over_quota_a_create_raises_or_queues(team, quota, figures):
    ours, small = team(**quota), {"cpu": 0.1, "memory": "64MiB"}
    runner = ours.client()
    with pytest.raises(dsec.QuotaExceeded, match="room for 3 of 4"):
        runner.create_many(4, over_quota="raise", **small)
    first, *_ = runner.create_many(3, over_quota="raise", **small)
    with pytest.raises(dsec.QuotaExceeded, match=figures):
        runner.create(over_quota="raise", **small)
    with ThreadPoolExecutor() as pool:
        queued = pool.submit(runner.create, **small)
        assert figures in eventually(lambda: waiting(runner))[0]
        assert ours.used().model_dump() == {"sandboxes": 3, "cpu": 0.3, "memory": 192 << 20, "storage": 0}
        first.stop()
        assert queued.result(20).run("true").ok


def test_a_wait_ends_at_its_deadline_or_when_the_quota_grows(team, client):
    runner = (ours := team(sandboxes=1, cpu=2)).client()
    with pytest.raises(dsec.QuotaExceeded, match="never fit"):
        runner.create(cpu=2.5)
    runner.create()
    with pytest.raises(dsec.QuotaExceeded, match="1 of 1 sandboxes"):
        runner.create(timeout=0.5)
    with ThreadPoolExecutor() as pool:
        queued = pool.submit(runner.create)
        eventually(lambda: waiting(runner))
        client.create().stop()
        client.projects.set_quota(ours.name, sandboxes=None)
        queued.result(20)
    assert client.projects.set_quota(ours.name, cpu=1).used.cpu == 2


def test_a_race_within_a_family_has_as_many_winners_as_its_quota(team):
    parent = team(sandboxes=4)
    racers = [team(parent, sandboxes=3).client(), team(parent).client("build"), parent.client()]

    def race(number):
        try:
            return racers[number % 3].create(over_quota="raise", job=f"j{number % 5}")
        except dsec.QuotaExceeded:
            return None

    with ThreadPoolExecutor(15) as pool:
        won = list(filter(None, pool.map(race, range(15))))
    assert len(won) == parent.used().sandboxes == 4


def test_a_burst_flows_through_a_small_quota(team):
    runner = team(sandboxes=2).client()
    for sb in runner.create_each(10):
        sb.stop()
    live, counts = 0, []
    for event in runner.events():
        live += {"assigned": 1, "ended": -1}.get(event["type"], 0) * len(event.get("ids", ()))
        counts.append(live)
    assert max(counts) == 2


def test_pools_forks_and_paused_sandboxes_count_and_a_full_project_can_grade(team):
    runner = (ours := team(sandboxes=3)).client()
    assert runner.call("print(1)").stdout == "1\n"
    agent = runner.create()
    (child,) = agent.fork()
    child.pause()
    with pytest.raises(dsec.QuotaExceeded):
        runner.create(over_quota="raise")
    with ThreadPoolExecutor() as pool:
        assert all(pool.map(lambda sb: sb.grade("true").passed, [agent, child]))
    eventually(lambda: ours.used().sandboxes == 3)


def test_storage(team, layer):
    parent = team(storage="7MiB")
    builder, other = team(parent).client("build"), parent.client("build")
    (layer / "data").write_bytes(os.urandom(3 << 20))
    used = builder.images.add(layer, "one").size
    assert 3 << 20 < parent.used().storage == used
    for size in (5 << 20, (7 << 20) - used - 4096):  # refused on the way, and only with its metadata
        (layer / "data").write_bytes(os.urandom(size))
        with pytest.raises(dsec.QuotaExceeded, match=f"{used:,} of 7,340,032 bytes"):
            other.images.add(layer, "two")
    assert parent.used().storage == used
    builder.images.remove("one")
    builder.images.gc()
    other.images.add(layer, "two")


def test_removing_a_project_frees_all_that_it_held(team, client, cluster, layer):
    builder = (ours := team(team())).client("build")
    builder.images.add(layer, "mine", at="/mine")
    sb = builder.create(layers=["mine"])
    client.projects.remove(ours.name)
    with pytest.raises(dsec.PermissionDenied):
        sb.run("true")
    with pytest.raises(dsec.InvalidRequest, match="never used again"):
        client.projects.create(ours.name)
    eventually(lambda: ours.name not in held(cluster, "lifecycle"))
    eventually(lambda: held(cluster, "imagefs")[ours.name]["storage"] == 0)


def held(cluster, service):
    async def ask():
        async with await cluster.bus() as bus:
            return json.loads((await bus.request(subjects.held(service), b"", 10)).data)["projects"]

    return asyncio.run(ask())
