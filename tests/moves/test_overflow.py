"""An overflow node, joined as a host of its own, with a partial copy of the store."""

import json
import shutil

import pytest

import dsec
from tests.waiting import eventually


def test_work_in_reach_spills_above_the_mark(start_cluster, new_cluster):
    control, cloud = start_cluster(env={"DSEC_MAX_SANDBOXES": 4, "DSEC_OVERFLOW_ABOVE": 0.5}), new_cluster()
    client, copy = control.client(), cloud.home.parent / "copy"
    shutil.copytree(control.home / "store", copy)
    credential = control.cli("node", "credential", check=True).stdout
    options = "--name", "cloud", "--label", "overflow", "--store", copy, "--detach"
    cloud.cli("node", "join", control.url, "-", *options, input=credential, check=True)
    eventually(lambda: len(client.nodes.list()) == 2)

    sandboxes = [client.create("python") for _ in range(3)]
    assert [sandbox.info().node for sandbox in sandboxes] == ["n0", "n0", "cloud"]
    why = json.loads(control.cli("replay", sandboxes[2].id, "--json", check=True).stdout)["placed"]
    assert "it is an overflow node, and the others were 50% full" in why

    sandboxes[0].run("head -c 300000 /dev/urandom >/new")
    before = sorted(copy.rglob("*"))
    sandboxes[0].snapshot("newer")
    assert sorted(copy.rglob("*")) == before
    assert [client.create("newer").info().node for _ in range(2)] == ["n0", "n0"]
    with pytest.raises(dsec.InfrastructureError, match="node cloud: its store lacks the layers"):
        client.create("newer", timeout=1)

    client.nodes.drain("cloud", drop_processes=True, timeout=0)  # a joined node has fewer rights on the bus
    sandboxes[1].stop()
    assert not client.nodes.drain("cloud", drop_processes=True, timeout=30).sandboxes
    assert sandboxes[2].run("true").ok
    client.nodes.undrain("cloud")
    assert sandboxes[0].fork()[0].info().node == "cloud"
