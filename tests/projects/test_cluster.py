"""What needs a cluster of its own: two nodes, TLS, restarts."""

import contextlib
import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import dsec
from tests import host
from tests.waiting import eventually


def nodes_of(client, count):
    return sorted(sb.info().node for sb in client.create_many(count))


def test_reserved_nodes_tls_and_restarts(start_cluster, tmp_path):
    cluster = start_cluster("--tls", "--nodes", "2", env={"DSEC_MAX_SANDBOXES": 3})
    root = cluster.client()
    kept, shared = eventually(lambda: len(nodes := sorted(root.top().nodes)) == 2 and nodes)
    root.projects.create("lab", sandboxes=4)
    root.projects.create("group", parent="lab")
    root.projects.reserve("lab", kept)
    token, revoked = (root.tokens.create("run", project="group") for _ in range(2))
    root.tokens.revoke(revoked)
    runner = cluster.client(token.token)

    assert nodes_of(root, 2) == [shared] * 2
    assert nodes_of(runner, 4) == [kept] * 3 + [shared]
    root.projects.reserve("lab", shared)
    with pytest.raises(dsec.InvalidRequest, match="reserved for another project"):
        root.create()
    root.projects.release(shared)
    with pytest.raises(dsec.NotFound, match="not reserved"):
        root.projects.release(shared)

    address = urlsplit(cluster.url)
    assert address.scheme == "tls"
    assert cluster.cli("project", "ls", check=True).stderr == ""
    with socket.create_connection((address.hostname, address.port), 10) as plain, plain.makefile("rb") as lines:
        assert json.loads(lines.readline().removeprefix(b"INFO"))["tls_required"]
        plain.sendall(b"CONNECT %s\r\nPING\r\n" % json.dumps({"jwt": token.token}).encode())
        with contextlib.suppress(ConnectionResetError):
            assert b"PONG" not in lines.readline()
    with pytest.raises(dsec.InfrastructureError, match="cannot trust"):
        dsec.Client(cluster.url, token.token)
    pem = Path(json.loads((cluster.home / "access.json").read_text())["ca"]).read_text()
    (ca := tmp_path / "ca.pem").write_text(f"Authority of the caf\xe9\n\n{pem}\n", "utf-8-sig", newline="\r\n")
    with dsec.Client(cluster.url, f"{token.token}\r\n", ca=str(ca)) as from_files:
        assert from_files.tokens.current().id == token.id

    for name in ("lifecycle", "projects", "nats"):
        cluster.kill(name)
    with pytest.raises(dsec.QuotaExceeded, match="4 of 4"):
        runner.create(over_quota="raise")

    cluster.down()
    cluster.up()
    with pytest.raises(dsec.PermissionDenied):
        cluster.client(revoked.token)
    lab = cluster.client().projects.get("lab")
    assert (lab.quota.sandboxes, lab.nodes) == (4, [kept])
    assert cluster.client(token.token).create(timeout=60).run("true").ok


def test_a_client_that_expects_tls_takes_no_plain_server(cluster):
    with pytest.raises(dsec.InfrastructureError, match=r"(?i)secure connection"):
        dsec.Client(cluster.url.replace("nats://", "tls://"), cluster.token)


def test_faults_neither_double_a_create_nor_keep_quota(start_cluster):
    cluster = start_cluster(env={"DSEC_NODE_TIMEOUT": 6})
    root = cluster.client()
    root.projects.create("lab", sandboxes=12)
    runner = cluster.client(root.tokens.create("run", project="lab").token)

    def used():
        return (amounts := root.projects.get("lab").used) and amounts.sandboxes

    with pytest.raises(dsec.InvalidRequest):
        runner.create(user="missing")
    assert used() == 0

    with ThreadPoolExecutor(12) as pool:
        cluster.kill("lifecycle", sig=signal.SIGSTOP)
        try:
            stored = [pool.submit(runner.create, over_quota="raise") for _ in range(6)]
            cluster.kill("nats", sig=signal.SIGSTOP)
            unread = [pool.submit(runner.create, over_quota="raise") for _ in range(6)]
            cluster.kill("nats")
        finally:
            cluster.kill("lifecycle", sig=signal.SIGCONT)
        made = {future.result().id for future in stored + unread}
    assert {sb.id for sb in runner.list()} == made
    assert len(made) == eventually(used) == 12

    host.kill(cluster, "dsec_nodeagent.keeper")
    eventually(lambda: used() == 0)
    runner.create_many(3, over_quota="raise")
    cluster.kill("nodeagent", sig=signal.SIGSTOP)
    try:
        cluster.kill("lifecycle")
        eventually(lambda: used() == 0, 30)
    finally:
        cluster.kill("nodeagent", sig=signal.SIGCONT)
