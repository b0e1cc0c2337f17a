"""Three servers of the bus, and two replicas of each control service, on one host."""

import asyncio
import json
import signal

import pytest

from tests.conftest import temporary
from tests.waiting import eventually

TOOK_OVER = "this replica now does the work"


@pytest.fixture(scope="module")
def replicated(request):
    with temporary(request.session, ("--servers", 3, "--replicas", 2)) as cluster:
        cluster.up()
        yield cluster


def pid_of(cluster, name, replica):
    service = cluster.service(name, replica=replica)
    return service["ready"] and service["pid"]


def working(cluster, name):
    """The replica that last took over."""
    logs = (cluster.home / "logs").glob(f"{name}*.log")
    lines = [json.loads(line) for log in logs for line in log.read_text().splitlines() if TOOK_OVER in line]
    return int(max(lines, key=lambda line: line["time"])["replica"])


def test_every_stream_is_on_three_servers(replicated):
    async def replicas():
        async with await replicated.bus() as bus:
            return {info.config.name: info.config.num_replicas for info in await bus.jetstream().streams_info()}

    replicated.client().list()
    streams = asyncio.run(replicas())
    assert {"DSEC_REQUESTS", "DSEC_EVENTS", "DSEC_TRAJECTORIES"} <= streams.keys() and set(streams.values()) == {3}


def test_a_standby_takes_over_from_a_stalled_lifecycle_which_then_gives_way(replicated):
    client = replicated.client()
    with client.create("python") as before:
        first = working(replicated, "lifecycle")
        pid = replicated.kill("lifecycle", replica=first, sig=signal.SIGSTOP, wait=False)
        try:
            with client.create("python") as during:
                assert {info.id for info in client.list()} == {before.id, during.id}
        finally:
            replicated.kill("lifecycle", replica=first, sig=signal.SIGCONT, wait=False)
        eventually(lambda: pid_of(replicated, "lifecycle", first) not in (False, pid), 30)
        assert working(replicated, "lifecycle") == 1 - first
        assert [info.id for info in client.list()] == [before.id]


def test_the_death_of_any_server_loses_no_command_and_repeats_none(replicated):
    client = replicated.client()
    with client.create("python") as sandbox:
        for server in range(3):
            under_way = sandbox.spawn(f"sleep 0.5; echo {server} >>/n")
            pid = replicated.kill("nats", replica=server, sig=signal.SIGKILL, wait=False)
            assert under_way.wait().ok
            with client.create("python") as other:
                assert other.run("echo up").stdout == "up\n"
            eventually(lambda: pid_of(replicated, "nats", server) not in (False, pid), 30)  # noqa: B023
        assert sandbox.run("cat /n").stdout == "0\n1\n2\n"
