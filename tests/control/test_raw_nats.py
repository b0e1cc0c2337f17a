"""The subjects as docs/subjects.md gives them, with a plain NATS client."""

import asyncio
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest


def talk(cluster, conversation):
    async def main():
        errors = []

        async def note(error):
            errors.append(str(error))

        bus = await cluster.bus(cluster.token, error_cb=note)

        async def ask(subject, payload):
            payload = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
            return json.loads((await bus.request(f"dsec.default.{subject}", payload, 20)).data.split(b"\n")[0])

        try:
            await conversation(bus, ask, errors)
        finally:
            await bus.close()

    asyncio.run(main())


def test_the_documented_example(cluster, client):
    client.create().stop()
    page = (Path(__file__).parents[2] / "docs/subjects.md").read_text()
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    env = cluster.env | {"DSEC_URL": cluster.url, "DSEC_TOKEN": cluster.token}
    assert subprocess.run([sys.executable, "-c", example], env=env, stdout=subprocess.PIPE).stdout == b"hello\n"


def test_a_plain_publish_creates_once(cluster, client):
    async def conversation(bus, ask, _):
        for _ in range(3):
            await bus.publish("dsec.default.create", b'{\r\n  "id": "twice", "image": "python", "job": "raw"\r\n}\r\n')
        while not (await ask("lifecycle.wait", {"request": "twice"}))["items"]:
            pass

    talk(cluster, conversation)
    (sb,) = client.list(job="raw")
    assert sb.run("echo hi").stdout == "hi\n"
    sb.stop()


@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        (b"not json", "Invalid JSON"),
        (b"", "image"),
        (b"[1]", "object"),
        (b"[" * 100_000, "Invalid JSON"),
        (b"\xef\xbb\xbf{}", "byte order mark"),
        ({"image": "python", "v": 2}, "v: "),
        ({"image": "python", "count": 10**9}, "count"),
        ({"image": "python", "id": "a.b"}, "dots"),
        ({"image": "python", "env": {"A": "x" * 900_000}}, "at most"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_malformed_request_is_answered(cluster, payload, cause):
    pids = cluster.service("lifecycle")["pid"]

    async def conversation(bus, ask, _):
        receipts = await bus.subscribe("dsec.default.inbox.first.mine")
        data = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
        await bus.publish("dsec.default.create.first.mine", data)
        number = (await receipts.next_msg(20)).headers["Nats-Sequence"]
        error = (await ask("lifecycle.wait", {"request": f"s{number}"}))["error"]
        assert error["kind"] == "InvalidRequest"
        assert cause in error["message"]

    talk(cluster, conversation)
    assert cluster.service("lifecycle")["pid"] == pids


def test_garbage_on_every_verb(cluster, client):
    async def conversation(_, ask, __):
        verbs = [f"lifecycle.{verb}" for verb in ("wait", "cancel", "get", "list", "stop", "events", "what")]
        verbs += [f"sandbox.{sb.id}.{verb}" for verb in ("start", "read", "write", "control", "release", "what")]
        for verb in verbs:
            for payload in (b"\xff\x00", {"surprise": 1}):
                assert (await ask(verb, payload))["error"]["kind"] == "InvalidRequest"

    with client.create() as sb:
        talk(cluster, conversation)
        assert sb.run("true").ok


def test_a_client_cannot_act_as_the_platform(cluster):
    async def conversation(bus, _, errors):
        forbidden = ["dsec.default.event.0.node.n0.ended", "dsec.other.create", "$JS.API.STREAM.LIST"]
        for subject in forbidden:
            await bus.publish(subject, b"{}")
        await bus.subscribe("dsec._system.inbox.>")
        await bus.subscribe("dsec.default.sandbox.>")
        await bus.flush()
        await bus.flush()  # the first can overtake what is still buffered
        assert len([error for error in errors if "permissions violation" in error]) == 5

    talk(cluster, conversation)
