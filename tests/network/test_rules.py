"""Rules, on real connections between a sandbox and the test hosts."""

import os
from pathlib import Path

import pytest

import dsec
from dsec_nodeagent.network.stack import abort
from tests import host
from tests.network.lab import NODE, OPENED, OTHER, PRIVATE, WEB
from tests.network.probes import Held, connect, expect, refusals
from tests.waiting import eventually

ROUTER = "dsec_nodeagent.network.router"


def test_a_domain_allows_that_name_alone(client):
    with client.create(network=["Web.Test:7"]) as sb:
        outcomes = {"web.test:7": "open", "WEB.test.:7": "open", "web.test:80": "refused", f"{WEB}:7": "refused"}
        expect(sb, outcomes | {"a.web.test:7": "unknown", "neighbour.test:7": "unknown"})
        eventually(lambda: len(refusals(sb)) == 4)
        assert refusals(sb) == [
            f"{place}: no rule allows it" for place in ("web.test:80", f"{WEB}:7", "a.web.test", "neighbour.test")
        ]


def test_wildcards_addresses_and_ranges(client):
    with client.create(network=["*.web.test", f"{OTHER}:7"]) as sb:
        expect(
            sb, {"a.web.test:7": "open", "a.web.test:80": "open", "b.web.test:7": "unknown", "web.test:7": "unknown"}
        )
        expect(sb, {f"{OTHER}:7": "open", f"{OTHER}:80": "refused", "other.test:7": "unknown"})
        sb.set_network(["11.1.1.0/24"])
        expect(sb, {f"{WEB}:7": "open", f"{OTHER}:80": "open", f"{NODE}:7": "refused"})


def test_a_closed_port_of_an_allowed_host_is_refused_and_is_no_violation(client):
    with client.create(network=["web.test"]) as sb:
        expect(sb, {"web.test:9": "refused"})
        assert refusals(sb) == []


@pytest.mark.parametrize("rules", [["public"], ["*.test", "0.0.0.0/0", f"{PRIVATE}:7", f"{NODE}:7"]])
def test_the_node_the_bus_and_private_hosts_stay_closed(cluster, client, rules):
    with client.create(network=rules) as sb:
        expect(sb, {"web.test:7": "open", f"{OTHER}:7": "open", f"{PRIVATE}:7": "refused", f"{NODE}:7": "refused"})
        names = ["to-private.test:7", "to-node.test:7", "to-loopback.test:7", f"to-loopback.test:{cluster.bus_port}"]
        assert connect(sb, *names) == ["unknown"] * 4
        assert connect(sb, f"127.0.0.1:{cluster.bus_port}") == ["refused"]
        eventually(lambda: len(refusals(sb)) == 5)
        assert all("unless the operator opens them" in detail for detail in refusals(sb))


def test_what_the_operator_opens_still_needs_a_rule(cluster, client):
    with client.create(network=["public"]) as sb:
        expect(sb, {f"{OPENED}:7": "refused", "opened.test:7": "unknown"})
        sb.set_network([OPENED, "opened.test", "on-node"])
        expect(sb, {f"{OPENED}:7": "open", "opened.test:7": "open", "opened.test:80": "refused"})
        expect(sb, {"to-loopback.test:7": "open", f"to-loopback.test:{cluster.bus_port}": "refused"})


def test_nothing_listens_inside_and_sandboxes_do_not_meet(client):
    with client.create(network=["public"]) as server, client.create(network=["public", "0.0.0.0/0"]) as other:
        assert server.run("tail -qn+2 /proc/net/tcp /proc/net/udp /proc/net/raw /proc/net/unix").stdout == ""
        server.spawn("python -m http.server 80")
        eventually(lambda: connect(server, "localhost:80", "240.0.0.2:80") == ["open"] * 2)
        expect(other, {"240.0.0.2:80": "refused", "240.0.0.1:80": "refused", "240.0.0.1:1": "refused"})


def test_allow_a_test_host_deny_all_pause_resume_connect(client):
    with client.create(network=["web.test", WEB]) as sb:
        expect(sb, {"web.test:7": "open", f"{WEB}:7": "open"})
        resolved = sb.run("getent ahostsv4 web.test").stdout.split()[0]
        sb.set_network([])
        sb.pause()
        sb.resume()
        expect(sb, {"web.test:7": "unknown", f"{WEB}:7": "refused", f"{resolved}:7": "refused"})


def test_taking_a_rule_away_cuts_connections_and_adding_one_does_not(client):
    with client.create(network=["web.test"]) as sb:
        held = Held(sb)
        sb.set_network(["web.test", "other.test"])
        sb.pause()
        assert held.state() == "open"
        sb.pause()
        sb.set_network(["other.test"])
        assert sb.info().state == "paused"
        assert held.state() == "ConnectionResetError"


def test_forks_get_the_present_rules_and_then_go_their_own_way(client):
    with client.create(network=["web.test"]) as parent:
        parent.set_network(["other.test"])
        with parent.fork()[0] as child:
            parent.set_network([])
            expect(child, {"web.test:7": "unknown", "other.test:7": "open"})
            with parent.fork()[0] as closed, child.fork()[0] as grandchild:
                expect(closed, {"web.test:7": "no-dns", f"{WEB}:7": "no-route"})
                expect(grandchild, {"web.test:7": "unknown", "other.test:7": "open"})


def test_a_grader_has_its_own_rules(client):
    with client.create(network=["web.test"]) as sb:
        sb.baseline()
        assert not sb.grade("getent hosts web.test").ok
        assert sb.grade("getent hosts other.test && ! getent hosts web.test", network=["other.test"]).ok


def test_a_replay_does_not_set_old_rules_again(client):
    first = client.create(key="network-replay")
    first.set_network(["web.test"])
    first.set_network([])
    with client.create(key="network-replay", replay=True) as again:
        again.set_network(["web.test"])
        expect(client.attach(again.id), {"web.test:7": "unknown"})


def test_without_rules_there_is_no_device_until_some_are_set(client):
    with client.create() as sb:
        sb.set_network([])
        assert "eth0" not in sb.run("cat /proc/net/dev").stdout
        sb.set_network(["web.test"])
        expect(sb, {"web.test:7": "open"})
        assert sb.diff() == []


def test_bad_rules_are_named_and_change_nothing(client):
    with pytest.raises(dsec.InvalidRequest, match=r"no service 'pipy'.* apt, npm, on-node, pypi"):
        client.create(network=["pipy"])
    with pytest.raises(dsec.InvalidRequest, match='backend="fncall"'):
        client.create(network=["pypi"], backend="fncall")
    with client.create(network=["web.test"]) as sb:
        for rules in (["pipy"], ["https://other.test"], "other.test"):
            with pytest.raises(dsec.InvalidRequest, match="network"):
                sb.set_network(rules)
        expect(sb, {"web.test:7": "open"})


def test_much_data_both_ways_and_a_half_close(client):
    code = """
import os, socket, threading
data, peer = os.urandom(30_000_000), socket.create_connection(("web.test", 7))
threading.Thread(target=lambda: (peer.sendall(data), peer.shutdown(socket.SHUT_WR))).start()
print(peer.makefile("rb").read() == data)"""
    with client.create(network=["web.test"]) as sb:
        assert sb.run(["python", "-c", code], timeout=60).stdout == "True\n"


def test_an_answer_that_a_reset_follows_arrives(lab, client):
    def answer(peer, *_):
        peer.recv(1)
        peer.sendall(b"too large")
        abort(peer)

    lab.world.serve(413, answer)
    with client.create(network=["web.test"]) as sb:
        result = sb.run("for n in {1..20}; do exec 3<>/dev/tcp/web.test/413; echo >&3; cat <&3; done")
        assert result.stdout == "too large" * 20


def test_connections_are_limited_and_ended_ones_make_room(client):
    code = """
import resource, socket, time
def connect():
    return socket.create_connection(("web.test", 7))
held = [connect() for _ in range(512)]
try:
    connect()
except ConnectionRefusedError:
    print("refused")
held.clear()
made = 0
while made < 1100:
    try:
        with connect() as peer:
            peer.sendall(b"x")
            made += peer.recv(1) == b"x"
    except ConnectionRefusedError:
        time.sleep(0.01)
print("done")"""
    with client.create(network=["web.test"]) as sb:
        assert sb.run(["python", "-c", code], timeout=100).stdout == "refused\ndone\n"
        assert refusals(sb) == ["more than 512 connections at once"]


def test_udp_is_refused_and_refusals_are_bounded(client):
    code = f"""
import socket
udp = socket.socket(type=socket.SOCK_DGRAM)
udp.connect(("web.test", 7))
udp.send(b"x")
try:
    udp.recv(1)
except ConnectionRefusedError:
    print(sum(socket.socket().connect_ex(("{OTHER}", port)) != 0 for port in range(1, 1001)))"""
    with client.create(network=["web.test"]) as sb:
        assert sb.run(["python", "-c", code], timeout=60).stdout == "1000\n"
        eventually(lambda: sb.violations()[-1].kind == "more")
        assert refusals(sb)[0] == "web.test:7 by UDP: only TCP is carried"
        assert len(refusals(sb)) < 256


def test_the_router_has_no_privileges_and_keeps_nothing_of_an_ended_sandbox(cluster, client):
    def devices():
        paths = [path for pid in host.processes(cluster, ROUTER) for path in Path(f"/proc/{pid}/fdinfo").iterdir()]
        return sum(os.path.realpath(path.parent.parent / "fd" / path.name) == "/dev/net/tun" for path in paths)

    with client.create(network=["web.test"]) as sb:
        Held(sb)
        eventually(lambda: devices() == 2)
        for pid in host.processes(cluster, ROUTER):
            assert f"CapPrm:\t{0:016}" in Path(f"/proc/{pid}/status").read_text()
    eventually(lambda: devices() == 0)


def test_if_the_router_dies_nothing_gets_out_until_the_rules_hold_again(cluster, client):
    with client.create(network=["web.test"]) as sb:
        held = Held(sb)
        doomed = sb.spawn(f"while grep -q eth0 /proc/net/dev; do sleep 0.01; done; echo > /dev/tcp/{OTHER}/7")
        host.kill(cluster, ROUTER)
        with pytest.raises(dsec.InfrastructureError, match="router"):
            doomed.wait()
        eventually(lambda: connect(sb, "web.test:7") == ["open"])
        expect(sb, {f"{OTHER}:7": "refused"})
        assert held.state() == "ConnectionResetError"
        assert sb.run("false").exit_code == 1
