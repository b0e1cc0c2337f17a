"""Simulated nodes, on the real bus and with the real services."""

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
