"""Several hosts. They are network namespaces on one switch, with no uplink."""

import contextlib
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.conftest import copy_images
from tests.network.lab import Network, on
from tests.waiting import eventually

CONTROL, NODE = "10.9.8.1", "10.9.8.2"


@pytest.fixture
def network():
    with contextlib.ExitStack() as stack:
        yield Network(stack)


def test_a_node_joins_with_an_address_and_a_credential_over_tls(network, new_cluster, seed, tmp_path):
    far = network.host(NODE)
    control = on(network.host(CONTROL), new_cluster("--listen", CONTROL, "--nodes", 0))
    copy_images(seed, control.home)
    control.up()
    assert control.url == f"tls://{CONTROL}:4222"
    credential = tmp_path / "credential"
    credential.write_text(control.cli("node", "credential", check=True).stdout, "utf-8-sig", newline="\r\n")

    node, twin = on(far, new_cluster()), on(far, new_cluster())
    node.cli("node", "join", CONTROL, credential, "--name", "far", "--detach", check=True)
    sandbox = control.cli("create", check=True).stdout.strip()
    assert control.cli("exec", sandbox, "echo", "hello").stdout == "hello\n"
    assert " far " in control.cli("ps").stdout
    assert not (node.home / "keys").exists()

    assert "already has a node named far" in twin.cli("node", "join", CONTROL, credential, "--name", "far").stderr
    assert "not a whole credential" in twin.cli("node", "join", CONTROL, "-", input="dsec1.abc").stderr
    assert "credential has format 2" in twin.cli("node", "join", CONTROL, "-", input="dsec2.abc").stderr

    ask = ["curl", "--silent", "--noproxy", "*", "-o", "/dev/null", f"https://{CONTROL}:8422/"]
    assert subprocess.run([*far.enter, *ask, "--cacert", control.home / "ca.pem"]).returncode == 0


def test_three_control_hosts_outlast_the_loss_of_one(network, new_cluster, tmp_path):
    addresses = [f"10.9.8.{number}" for number in (1, 2, 3)]
    shared = ["--peers", ",".join(addresses), "--store", tmp_path / "store", "--credential", tmp_path / "keys"]
    hosts = [
        on(network.host(address), new_cluster("--listen", address, "--name", f"host{number}", *shared))
        for number, address in enumerate(addresses)
    ]
    (tmp_path / "keys").write_text(hosts[0].cli("node", "credential", "--control", check=True).stdout)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda host: host.up(), hosts))

    sandbox = hosts[0].cli("create", check=True).stdout.strip()
    node = json.loads(hosts[0].cli("ps", "--json").stdout)[0]["node"]
    leads = ["now does the work" in (host.home / "logs/lifecycle.log").read_text() for host in hosts]
    lost = max((number for number in range(3) if node != f"host{number}"), key=leads.__getitem__)
    network.switch.run(f"ip link set to{addresses[lost]} down")
    survivor = hosts[lost - 1]
    for host in (survivor, hosts[lost - 2]):  # or its services would get their share of requests for many minutes
        peers = [*host.command()[:3], "ss", "--tcp", "--numeric", "sport = :4222"]
        eventually(lambda: addresses[lost] not in subprocess.check_output(peers, text=True))  # noqa: B023
    assert survivor.cli("exec", sandbox, "echo", "alive", check=True).stdout == "alive\n"
    assert survivor.cli("run", "python", "echo", "new", check=True).stdout == "new\n"
