"""A node on another host. The hosts are network namespaces with a cable between them and no uplink."""

import contextlib
import subprocess

import pytest

from tests.conftest import copy_images
from tests.network.lab import Namespace

CONTROL, NODE = "10.9.8.1", "10.9.8.2"


@pytest.fixture
def cable():
    with contextlib.ExitStack() as stack:
        ends = Namespace(stack), Namespace(stack)
        ends[0].run(f"ip link add cable type veth peer name cable netns {ends[1].pid}")
        for end, address in zip(ends, (CONTROL, NODE), strict=True):
            end.run(f"ip address add {address}/24 dev cable; ip link set cable up")
        yield ends


def on(host, cluster):
    """Its commands now run there."""
    command = cluster.command
    cluster.command = lambda *args: [*host.enter[:-1], *command(*args)]
    return cluster


def test_a_node_joins_with_an_address_and_a_credential_over_tls(cable, new_cluster, seed, tmp_path):
    control = on(cable[0], new_cluster("--listen", CONTROL, "--nodes", 0))
    copy_images(seed, control.home)
    control.up()
    assert control.url == f"tls://{CONTROL}:4222"
    credential = tmp_path / "credential"
    credential.write_text(control.cli("node", "credential", check=True).stdout, "utf-8-sig", newline="\r\n")

    node, twin = on(cable[1], new_cluster()), on(cable[1], new_cluster())
    node.cli("node", "join", CONTROL, credential, "--name", "far", "--detach", check=True)
    sandbox = control.cli("create", check=True).stdout.strip()
    assert control.cli("exec", sandbox, "echo", "hello").stdout == "hello\n"
    assert " far " in control.cli("ps").stdout
    assert not (node.home / "keys").exists()

    assert "already has a node named far" in twin.cli("node", "join", CONTROL, credential, "--name", "far").stderr
    assert "not a whole credential" in twin.cli("node", "join", CONTROL, "-", input="dsec1.abc").stderr

    ask = ["curl", "--silent", "--noproxy", "*", "-o", "/dev/null", f"https://{CONTROL}:8422/"]
    assert subprocess.run([*cable[1].enter, *ask, "--cacert", control.home / "ca.pem"]).returncode == 0
