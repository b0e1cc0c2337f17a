"""Three servers of the bus, and two replicas of each control service, on one host."""

import asyncio
import json
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import dsec
from dsec import history
from dsec.loadgen import Simulation
from dsec_cluster import voice
from dsec_schemas.sandboxes import SHARDS, shard_of
from tests.conftest import temporary
from tests.control.test_raw_nats import talk
from tests.observe.test_monitoring import scrape
from tests.waiting import eventually


@pytest.fixture(scope="module")
def replicated(request):
    with temporary(request.session, ("--servers", 3, "--replicas", 2)) as cluster:
        cluster.up()
        with Simulation(4, home=cluster.home):
            yield cluster


def pid_of(cluster, name, replica):
    service = cluster.service(name, replica=replica)
    return service["ready"] and service["pid"]


def divided(cluster):
    return all(pid_of(cluster, "lifecycle", n) and figure(cluster, n, "dsec_shards") == SHARDS // 2 for n in range(2))


def figure(cluster, replica, *name):
    return scrape(cluster, "lifecycle", replica).get(name, 0)


def singles(client, count, **options):
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(lambda _: client.create(backend="simulated", **options), range(count)))


def test_a_server_is_mute_if_only_its_peers_are_heard(replicated):
    """No real one can be made mute at will, so a name that never speaks stands in for it."""
    url = replicated.url.split(",")[0]
    for name, mute in (("dsec-0", False), ("dsec-1", False), ("dsec-2", False), ("dsec-9", True)):
        assert asyncio.run(voice.is_mute(replicated.home, url, None, name, 1 if mute else 12)) == mute


def test_every_stream_is_on_three_servers(replicated):
    async def replicas():
        async with await replicated.bus() as bus:
            return {info.config.name: info.config.num_replicas for info in await bus.jetstream().streams_info()}

    replicated.client().list()
    streams = asyncio.run(replicas())
    assert {"DSEC_REQUESTS", "DSEC_EVENTS", "DSEC_TRAJECTORIES"} <= streams.keys() and set(streams.values()) == {3}


def test_the_replicas_divide_the_work_and_answer_for_all_of_it(replicated):
    client, admitted = replicated.client(), ("dsec_events_total", "admitted")
    eventually(lambda: divided(replicated))
    before = [figure(replicated, n, *admitted) for n in range(2)]
    boxes = singles(client, 60, job="divided")
    shares = [figure(replicated, n, *admitted) - before[n] for n in range(2)]
    assert sum(shares) == 60 and min(shares) >= 10

    for _ in range(4):
        boxes += client.create_many(400, backend="simulated", job="divided")
    listed = client.list_info(job="divided")
    assert Counter(info.id for info in listed) == Counter(box.id for box in boxes)
    assert client.look.overview(job="divided").tags["running"] == client.look.members(job="divided").total == 1660
    assert client.projects.get().used.sandboxes == 1660
    for box in boxes[:20]:
        box.stop()
        assert client.info(box.id).ending == "stopped"
    for key in "abcdef":
        assert len({box.id for box in singles(client, 4, job="divided", key=key)}) == 1


def test_a_fork_and_a_grader_find_their_parent_in_any_shard(replicated):
    with replicated.client().create("python", key="parent") as parent:
        parent.run("echo kept >/f")
        forks = parent.fork(8)
        assert [fork.run("cat /f").stdout for fork in forks] == ["kept\n"] * 8
        assert len({shard_of(fork.id) for fork in forks}) > 1
        for fork in forks:
            fork.stop()
        assert all(parent.grade("cat /f", keep=["/f"]).passed for _ in range(3))


def test_plain_nats_needs_to_know_no_shard(replicated):
    async def conversation(bus, ask, _):
        for number in range(6):
            request = {"id": f"raw{number}", "image": "python", "backend": "simulated", "key": f"key{number}"}
            for _ in range(2):
                await bus.publish("dsec.default.create", json.dumps(request | {"job": "raw"}).encode())
            while not (await ask("lifecycle.wait", {"request": request["id"]}))["items"]:
                pass
            assert len((await ask("lifecycle.list", {"job": "raw"}))["items"]) == 1
            await ask("lifecycle.cancel", {"request": request["id"]})
        await bus.publish("dsec.default.create", b'{"id": "bad", "key": "k"}')
        while "error" not in (answer := await ask("lifecycle.wait", {"request": "bad"})):
            pass
        assert "image" in answer["error"]["message"]

    talk(replicated, conversation)


def test_a_quota_holds_while_a_replica_dies_and_one_stalls(replicated):
    admin = replicated.client()
    admin.projects.create("bounded", sandboxes=3)
    client = replicated.client(admin.tokens.create("run", project="bounded").token)
    kept, done, going = client.create(backend="simulated"), [], [True]

    def work():
        while going:
            client.create(backend="simulated").stop()
            done.append(1)

    def goes_on():
        goal = len(done) + 12
        eventually(lambda: len(done) > goal or any(worker.done() for worker in workers), 60)

    with ThreadPoolExecutor(6) as pool:
        workers = [pool.submit(work) for _ in range(6)]
        try:
            goes_on()
            replicated.kill("lifecycle", replica=0)
            goes_on()
            eventually(lambda: divided(replicated), 30)
            replicated.kill("lifecycle", replica=1, sig=signal.SIGSTOP, wait=False)
            try:
                eventually(lambda: figure(replicated, 0, "dsec_shards") == SHARDS, 30)
                goes_on()
            finally:
                replicated.kill("lifecycle", replica=1, sig=signal.SIGCONT, wait=False)
            eventually(lambda: divided(replicated), 30)
            goes_on()
        finally:
            going.clear()
    for worker in workers:
        worker.result()

    assert [box.id for box in client.list()] == [kept.id]
    rebuilt, most = history.Rebuilt(), 0
    for record in client.events():
        rebuilt.apply(record)
        most = max(most, rebuilt.state.held["bounded--run"].sandboxes)
    assert most == 3 and len(rebuilt.state.sandboxes) == len(done) + 1
    singles(client, 2)
    with pytest.raises(dsec.QuotaExceeded, match="3 of 3"):
        client.create(backend="simulated", over_quota="raise")


def test_the_death_of_any_server_loses_no_command_and_repeats_none(replicated):
    client = replicated.client()
    with client.create("python") as sandbox:
        for server in range(3):
            under_way = sandbox.spawn(f"sleep 0.5; echo {server} >>/n")
            pid = replicated.kill("nats", replica=server, sig=signal.SIGKILL, wait=False)
            assert under_way.wait().ok
            with client.create("python") as other:
                assert other.run("echo up").stdout == "up\n"
            eventually(lambda: pid_of(replicated, "nats", server) not in (False, pid), 30)  # noqa: B023
        assert sandbox.run("cat /n").stdout == "0\n1\n2\n"
