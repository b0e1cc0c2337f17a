"""Simulated nodes, on the real bus and with the real services."""

import signal
from collections import Counter

import pytest

import dsec
from dsec.loadgen import Simulation


def test_each_kind_of_node_gets_only_its_own_work(cluster, client):
    with Simulation(4, capacity=50, home=cluster.home):
        stand_ins = client.create_many(120, backend="simulated", job="stand-ins")
        nodes = Counter(info.node for info in client.list_info(job="stand-ins"))
        assert len(nodes) == 4 and all(name.startswith("sim-") for name in nodes) and max(nodes.values()) <= 50

        for real in client.create_many(8):
            with real:
                assert real.info().node not in nodes and real.run("echo ok").stdout == "ok\n"

        stand_ins[0].stop()
        assert client.info(stand_ins[0].id).ending == "stopped"
    assert client.list(job="stand-ins") == []
    assert client.info(stand_ins[-1].id).ending == "stopped"


def test_they_need_a_running_cluster(tmp_path):
    with pytest.raises(dsec.InfrastructureError, match="none is running"), Simulation(1, home=tmp_path):
        pass


def test_a_burst_spreads_evenly_and_in_few_orders(cluster, client):
    with Simulation(40, home=cluster.home):
        client.create_many(3000, backend="simulated", job="spread")
        orders = list(client.events(job="spread", types=["assigned"]))
    held = Counter(order["node"] for order in orders for _ in order["ids"])
    assert held.total() == 3000 and max(held.values()) <= 1.1 * 3000 / 40
    assert len(orders) < 1500


def test_an_ordinary_create_waits_for_a_real_node(start_cluster):
    cluster = start_cluster(env={"DSEC_NODE_TIMEOUT": 3})
    client = cluster.client()
    with Simulation(1, home=cluster.home):
        cluster.kill("nodeagent", sig=signal.SIGSTOP)
        try:
            cluster.kill("placement")
            with pytest.raises(dsec.InfrastructureError, match="a node to join"):
                client.create(timeout=2)
        finally:
            cluster.kill("nodeagent", sig=signal.SIGCONT)
