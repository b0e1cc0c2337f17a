"""An overflow node, joined as a host of its own, with a partial copy of the store."""

import asyncio
import json
import shutil
import subprocess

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


def test_a_node_with_a_bad_store_harms_no_image_and_holds_up_no_drain(start_cluster, new_cluster, tmp_path):
    control = start_cluster("--nodes", 2, env={"DSEC_OVERFLOW_ABOVE": 0})
    bad, credential, copy = new_cluster(env={"DSEC_STORE_TIMEOUT": 1}), tmp_path / "credential", tmp_path / "copy"
    with credential.open("w") as file:
        credential.chmod(0o644)
        subprocess.run(control.command("node", "credential"), env=control.env, stdout=file, check=True)
    assert credential.stat().st_mode & 0o777 == 0o600

    def join(*options, check=False):
        return bad.cli("node", "join", control.url, credential, "--name", "bad", "--detach", *options, check=check)

    (store := control.home / "store").rename(copy)
    assert f"the directory {store}, which this host lacks" in join().stderr
    assert "leave it out" in join("--label", "overflow=false").stderr
    shutil.copytree(copy, store)
    for path in copy.glob("*/*"):
        path.write_bytes(b"half a copy")
    client = control.client()
    sandbox = client.create("python", avoid_nodes=["n1"])
    join("--label", "overflow", "--store", copy, check=True)
    eventually(lambda: len(client.nodes.list()) == 3)

    assert not client.nodes.drain("n0", drop_processes=True, timeout=30).sandboxes
    assert "did not move to node bad" in (control.home / "logs/nodeagent-n0.log").read_text()
    assert sandbox.info().node == "n1"

    async def catalog():
        bus = await control.bus()
        info = await bus.jetstream().stream_info("dsec-images", subjects_filter=">")
        await bus.close()
        return {subject.rpartition(".")[2] for subject in info.state.subjects}

    assert {"joined", "damaged"} & asyncio.run(catalog()) == {"joined"}
