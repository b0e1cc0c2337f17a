"""Metrics, health, logs and the AsyncAPI document, against running services."""

import asyncio
import json
import re
import signal

import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from dsec_schemas import asyncapi, wire
from dsec_schemas.rights import Holder
from tests.waiting import eventually


def scrape(cluster, name, replica=0):
    text = requests.get(f"{cluster.service(name, replica=replica)['metrics']}/metrics", timeout=30).text
    families = text_string_to_metric_families(text)
    return {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}


def health(cluster, name):
    return requests.get(f"{cluster.service(name)['metrics']}/health", timeout=30)


def test_every_service_is_a_healthy_target(cluster):
    targets = json.loads((cluster.home / "prometheus.json").read_text())
    names = {item["name"] for item in cluster.status()["services"]} - {"nats"}
    assert {target["labels"]["service"] for target in targets} == names
    for name in names:
        assert health(cluster, name).json()["healthy"]
        assert scrape(cluster, name)["process_resident_memory_bytes",] > 2**20


def test_metrics_follow_what_happens(cluster, client):
    before = scrape(cluster, "lifecycle")
    with client.create() as sandbox:
        sandbox.run("true")
        during = scrape(cluster, "lifecycle")
        assert during["dsec_sandboxes", "running"] >= 1
        assert during["dsec_sandbox_start_seconds_count",] == before["dsec_sandbox_start_seconds_count",] + 1
        eventually(lambda: scrape(cluster, "nodeagent")["dsec_node_sandboxes",] >= 1)
    client.info(sandbox.id)
    stopped = ("dsec_sandboxes_ended_total", "stopped")
    assert scrape(cluster, "lifecycle")[stopped] > before[stopped]
    assert ("dsec_sandboxes_ended_total", "lost") in before
    assert {value for key, value in scrape(cluster, "nodeagent").items() if key[0] == "dsec_keeper_up"} == {1}
    assert scrape(cluster, "placement")["dsec_nodes", "healthy"] >= 1
    requests.get(f"{cluster.service('gateway')['metrics']}/no/such/page", timeout=30)
    assert scrape(cluster, "gateway")["dsec_http_responses_total", "404"] >= 1


def test_health_and_logs_show_a_silent_bus(new_cluster):
    cluster = new_cluster("--nodes", "0", env={"DSEC_NODE_TIMEOUT": 3})
    cluster.up()
    cluster.kill("nats", sig=signal.SIGSTOP)
    try:
        eventually(lambda: health(cluster, "placement").status_code == 503)
        assert health(cluster, "placement").json()["checks"] == {"serving": True, "bus": False}
    finally:
        cluster.kill("nats", sig=signal.SIGCONT)
    eventually(lambda: health(cluster, "placement").ok)
    log = cluster.home / "logs/placement.log"
    eventually(lambda: "connected again" in log.read_text())
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    assert all(line["service"] == "placement" and line["time"].endswith("Z") for line in lines)
    assert lines[0]["message"] == "ready" and "warning" in {line["level"] for line in lines}


def test_other_requests_are_refused(cluster):
    url = cluster.service("placement")["metrics"]
    assert requests.get(f"{url}/other", timeout=30).status_code == 404
    assert requests.delete(f"{url}/metrics", timeout=30).status_code == 405
    with pytest.raises(requests.ConnectionError):
        requests.get(f"{url}/health", headers={"Long": "x" * 40_000}, timeout=30)
    assert health(cluster, "placement").ok


def test_the_document_is_whole(cluster):
    text = cluster.cli("asyncapi", check=True).stdout
    document = json.loads(text)
    for reference in re.findall(r'"\$ref": "#/([^"]*)"', text):
        target = document
        for part in reference.split("/"):
            target = target[part]
    create = document["channels"]["create"]
    assert create["address"] == "dsec.{scope}.create" and list(create["parameters"]) == ["scope"]
    assert document["components"]["schemas"]["Create"]["required"] == ["image"]


def test_the_services_answer_as_the_document_says(cluster, client):
    """An empty request gets the documented reply, or else the complaint that the documented request makes of it."""
    holder = Holder.of(cluster.token)

    async def ask_all(sandbox):
        places = {"scope": holder.project, "token": holder.id, "node": "n0", "sandbox": sandbox.id}
        async with await cluster.bus(cluster.token) as bus:

            async def ask(subject):
                return (await bus.request(subject.format(**places), b"{}", timeout=20)).data

            for name in ("lifecycle", "rollouts", "projects"):
                subject, verbs = asyncapi.SERVICES[name]
                assert set(re.search(r'it has ([^"]*)', (await ask(subject("x"))).decode())[1].split(", ")) == {*verbs}
            for channel in asyncapi.channels():
                if not channel.replies or channel.name in ("sandbox.stop", "lifecycle.blob"):
                    continue
                answer = await ask(channel.subject)
                try:
                    wire.decode(channel.message, b"{}")
                except wire.InvalidRequest as error:
                    assert answer == wire.encode_error(error), channel.name
                else:
                    wire.decode_reply(channel.replies[0], answer)

    with client.create() as sandbox:
        asyncio.run(ask_all(sandbox))
