"""What dies takes with it only what depends on it. Two nodes on one host."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import dsec
from dsec import submission
from dsec.connection import Connection
from tests import host
from tests.conftest import temporary
from tests.faults.hosts import HELPERS, busybox, read
from tests.imagefs.test_read_path import Data
from tests.waiting import eventually


@pytest.fixture(scope="module")
def cluster(request):
    with temporary(request.session, ("--nodes", 2), {"DSEC_STORE_TIMEOUT": 2}) as own:
        own.up()
        yield own


@pytest.fixture(scope="module")
def client(cluster, tmp_path_factory):
    opened = cluster.client()
    opened.images.add(busybox(tmp_path_factory.mktemp("image")), "busybox")
    return opened


def under_way(pool, sandbox):
    """A command that has begun, and ends once the sandbox has the file /go."""
    running = pool.submit(sandbox.run, "echo once >>/list; until [ -e /go ]; do sleep 0.05; done; cat /list")
    eventually(lambda: sandbox.run("cat /list").ok)
    return running


@pytest.mark.parametrize("service", ["projects", "rollouts", "gateway"])
def test_a_command_outlives_a_service_that_it_does_not_need(cluster, client, service):
    with client.create("busybox") as sandbox, ThreadPoolExecutor() as pool:
        running = under_way(pool, sandbox)
        cluster.kill(service, wait=False)
        client.create("busybox").stop()
        sandbox.run("echo >/go")
        assert running.result().stdout == "once\n" and client.projects.list()


@pytest.mark.parametrize("process", ["keeper", "fuse"])
def test_only_the_sandboxes_that_depend_on_it_are_lost(cluster, client, process):
    nodes = {"n0": [], "n1": []}
    while min(map(len, nodes.values())) < 2:
        for sandbox in client.create_many(4, "busybox"):
            nodes[sandbox.info().node].append(sandbox)
    (busy, idle, *_), (spared, *_) = nodes.values()
    with ThreadPoolExecutor() as pool:
        doomed, running = under_way(pool, busy), under_way(pool, spared)
        host.kill(cluster, HELPERS[process], only=lambda pid: "/run/n0" in read(f"/proc/{pid}/cmdline"))
        with pytest.raises(dsec.SandboxLost):
            doomed.result()
        spared.run("echo >/go")
        assert running.result().stdout == "once\n"
    eventually(lambda: client.info(idle.id).ending == "lost" and not host.cgroups(idle.id))
    for sandbox in [*nodes["n1"], *client.create_many(4, "busybox")]:
        assert sandbox.run("echo up").stdout == "up\n"
        sandbox.stop()


def test_a_slow_store_holds_up_only_those_that_wait_for_it(cluster, client):
    blob = (data := Data(cluster, client, "slow", 1)).objects[".0"]
    with data.sandbox() as waiting, ThreadPoolExecutor() as pool:
        blob.rename(blob.with_name("aside"))
        os.mkfifo(blob)  # opening it blocks
        try:
            reading = pool.submit(waiting.run, "cat /data/0")
            for sandbox in client.create_many(4, "busybox"):
                assert sandbox.run("echo up").stdout == "up\n"
            with pytest.raises(dsec.InfrastructureError, match="cannot read the layer store: it does not answer"):
                reading.result()
        finally:
            os.close(os.open(blob, os.O_RDWR))
            blob.with_name("aside").rename(blob)
        assert waiting.run("cat /data/0 >/dev/null").ok


def test_a_create_that_the_bus_has_mislaid_is_sent_again(client, monkeypatch):
    """A stand-in for the bus gives the first receipt, and stores nothing."""
    send, mislaid = Connection.send, []

    async def mislay_one(connection, subject, *rest):
        if ".create." in subject and not mislaid:
            mislaid.append(subject)
            return b""
        return await send(connection, subject, *rest)

    monkeypatch.setattr(Connection, "send", mislay_one)
    monkeypatch.setattr(submission, "RESEND_AFTER", 0)
    with client.create("busybox", job="mislaid", timeout=10) as sandbox:
        assert mislaid and [one.id for one in client.list(job="mislaid")] == [sandbox.id]
