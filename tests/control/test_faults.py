import asyncio
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import dsec
from tests import host
from tests.waiting import eventually


def test_work_outlives_any_service(start_cluster):
    cluster = start_cluster()
    client = cluster.client()
    sb = client.create(key="k")
    sh = sb.shell()
    sh.run("x=kept")
    for count, name in enumerate(["lifecycle", "placement", "nodeagent", "imagefs", "nats"], 1):
        with ThreadPoolExecutor() as pool:
            running = pool.submit(sb.run, f"echo x >>/n; until [ -e /{name} ]; do sleep 0.02; done; wc -l </n")
            creating = pool.submit(client.create_many, 30, job=name)
            eventually(lambda: client.list(job=name))  # noqa: B023
            cluster.kill(name)
            assert sh.run(f"touch /{name}; echo $x").stdout == "kept\n"
            assert running.result().stdout == f"{count}\n"
            for box in creating.result():
                assert box.run("true").ok
                box.stop()
        assert [box.id for box in client.list()] == [sb.id]
    with pytest.raises(dsec.KeyInUse):
        client.create(key="k")

    host.kill(cluster, "dsec_nodeagent.launcher")
    eventually(lambda: not host.processes(cluster, "dsec_nodeagent.launcher"))
    assert sb.run("true").ok
    assert all(box.run("true").ok for box in client.create_many(10))


def test_a_dead_keeper_loses_its_sandboxes_and_no_more(start_cluster):
    cluster = start_cluster()
    client = cluster.client()
    sb = client.create()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(sb.run, ["sleep", "16180.3"])
        eventually(lambda: host.running("16180.3"))
        host.kill(cluster, "dsec_nodeagent.keeper")
        with pytest.raises(dsec.SandboxLost, match="keeper"):
            running.result()
    assert not host.running("16180.3")
    eventually(lambda: not host.cgroups(sb.id))
    assert client.create().run("true").ok

    (survivor,) = client.list()
    cluster.down()
    cluster.up()
    client = cluster.client()
    eventually(lambda: client.info(survivor.id).ending == "lost")


def test_a_silent_node_is_lost_and_clears_up_when_it_returns(start_cluster):
    cluster = start_cluster(env={"DSEC_NODE_TIMEOUT": 2})
    sb = cluster.client().create()
    cluster.kill("nodeagent", sig=signal.SIGSTOP)
    try:
        eventually(lambda: sb.info().ending == "lost")
    finally:
        cluster.kill("nodeagent", sig=signal.SIGCONT)
    eventually(lambda: not host.cgroups(sb.id))
    with pytest.raises(dsec.SandboxLost, match="silent"):
        sb.run("true")
    ((cause, count),) = cluster.client().look.overview().causes.items()
    assert cause.startswith("lost: ") and "silent" in cause and count == 1


def test_a_refusal_leads_to_another_node(start_cluster):
    """Placement is stopped and a stand-in answers once, with a node that is already full."""
    cluster = start_cluster("--nodes", "2", "--max-sandboxes", "1")
    client = cluster.client()
    full = client.create().info().node
    cluster.kill("placement", sig=signal.SIGSTOP)

    async def stand_in(pool):
        bus = await cluster.bus()
        requests = await bus.subscribe("dsec._system.placement.place")
        await bus.flush()
        creating = pool.submit(client.create)
        share = {"node": full, "count": 1, "ticket": {"placer": "stand-in", "serial": 1}}
        await (await requests.next_msg(20)).respond(json.dumps({"answers": [{"shares": [share]}]}).encode())
        await bus.drain()
        return creating

    with ThreadPoolExecutor() as pool:
        try:
            creating = asyncio.run(stand_in(pool))
        finally:
            cluster.kill("placement")
        sb = creating.result()
    steps = [event for event in client.events(sandbox=sb.id) if event["type"] not in ("admitted", "waiting")]
    story = [(event["type"], event["node"] == full) for event in steps]
    assert story == [("assigned", True), ("refused", True), ("assigned", False), ("started", False)]
