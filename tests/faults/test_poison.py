"""Unreadable messages, sent with a service's rights to every stream and every subject that a service listens on."""

import asyncio
import contextlib
import json
import re

import nats.errors
import pytest

from dsec_schemas import subjects
from tests.conftest import temporary
from tests.faults.hosts import busybox

POISONS = [b"\xff\x00{", b"[]", b'{"no": "such"}', b'{"type": "started", "kind": "tagged", "ids": 7}']


@pytest.fixture(scope="module")
def cluster(request, tmp_path_factory):
    with temporary(request.session, ("--replicas", 2)) as own:
        own.up()
        own.client().images.add(busybox(tmp_path_factory.mktemp("image")), "busybox")
        yield own


def concrete(pattern):
    """The subject for a pattern, in the default project."""
    parts = ["default" if number == 1 and part == "*" else part for number, part in enumerate(pattern.split("."))]
    return ".".join("0" if part in "*>" else part for part in parts)


async def subscribed(cluster):
    """By the server's own list, so that no subject is forgotten."""
    async with await cluster.bus() as bus:
        report = json.loads((await bus.request("$SYS.REQ.ACCOUNT.PING.CONNZ", b'{"subscriptions": true}', 10)).data)
    patterns = {one for client in report["data"]["connections"] for one in client.get("subscriptions_list", ())}
    return {concrete(one) for one in patterns if one.startswith("dsec.") and ".inbox." not in one}


async def stored(cluster):
    async with await cluster.bus() as bus:
        found = {concrete(one) for info in await bus.jetstream().streams_info() for one in info.config.subjects}
    events = [
        subjects.event("default", 0, *rest) for rest in (("lifecycle", "n0", "assigned"), ("node", "n0", "ended"))
    ]
    return found | {*events, subjects.hosted("default", "open", "x"), subjects.leader("rollouts")}


async def poison(cluster, targets):
    """Returns the errors that come back."""
    async with await cluster.bus() as bus:
        replies = await bus.subscribe(f"{subjects.inbox('*')}.poison")
        for subject in sorted(targets):
            for payload in POISONS:
                await bus.publish(subject, payload, f"{subjects.inbox(subjects.project_of(subject))}.poison")
        answers = []
        with contextlib.suppress(nats.errors.TimeoutError):
            while True:
                answers.append((await replies.next_msg(1)).data)
    return [json.loads(answer)["error"] for answer in answers if answer.startswith(b'{"error"')]


def works(client, sandbox, tmp_path):
    assert sandbox.run("echo alive").stdout == "alive\n"
    client.images.add(busybox(tmp_path), "again")
    with client.create("again", timeout=30) as new:
        assert new.run("echo up").stdout == "up\n"
    assert {"admitted", "started", "ended"} <= {event["type"] for event in client.events(sandbox=new.id)}
    assert client.projects.list()


def restarted(cluster):
    return {service["name"] for service in cluster.status()["services"] if service["restarts"]}


def test_a_poisoned_request_gets_a_clear_error_and_ends_no_service(cluster, tmp_path):
    client = cluster.client()
    with client.create("busybox") as sandbox:
        targets = asyncio.run(subscribed(cluster)) - asyncio.run(stored(cluster))
        assert {subjects.heartbeat("0"), subjects.sandbox("default", sandbox.id, "0")} <= targets
        lists = [re.search("; it has (.*)", error["message"]) for error in asyncio.run(poison(cluster, targets))]
        verbs = {verb for found in lists if found for verb in re.split(", | and ", found[1])}
        assert {"wait", "attach", "revoke"} <= verbs
        targets = {one[:-1] + verb for one in targets if one.endswith(".0") for verb in verbs}
        errors = asyncio.run(poison(cluster, targets))
        assert any("Invalid JSON" in error["message"] for error in errors)
        works(client, sandbox, tmp_path)
    assert not restarted(cluster)


def test_a_poisoned_stream_is_read_on_also_after_a_restart(cluster, tmp_path):
    client = cluster.client()
    with client.create("busybox") as sandbox:
        asyncio.run(poison(cluster, asyncio.run(stored(cluster))))
        works(client, sandbox, tmp_path)
        assert restarted(cluster) <= {"rollouts"}  # its seat was among them, and may have changed hands
        for service in cluster.status()["services"]:
            if service["name"] != "gateway":
                cluster.kill(service["name"], service["node"], replica=service["replica"])
        works(client, sandbox, tmp_path)
        with client.rollouts.attach("job") as trainer:
            assert trainer.finished(timeout=0) == []
        assert len(list(client.events())) > 4
