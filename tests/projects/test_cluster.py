"""What needs a cluster of its own: two nodes, TLS, restarts."""

import contextlib
import json
import socket
from urllib.parse import urlsplit

import pytest

import dsec
from tests.waiting import eventually


def nodes_of(client, count):
    return sorted(sb.info().node for sb in client.create_many(count))


def test_reserved_nodes_tls_and_restarts(start_cluster):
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

    address = urlsplit(cluster.url)
    assert address.scheme == "tls"
    with socket.create_connection((address.hostname, address.port), 10) as plain, plain.makefile("rb") as lines:
        assert json.loads(lines.readline().removeprefix(b"INFO"))["tls_required"]
        plain.sendall(b"CONNECT %s\r\nPING\r\n" % json.dumps({"jwt": token.token}).encode())
        with contextlib.suppress(ConnectionResetError):
            assert b"PONG" not in lines.readline()
    with pytest.raises(dsec.InfrastructureError, match="cannot trust"):
        dsec.Client(cluster.url, token.token)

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
