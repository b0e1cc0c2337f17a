"""Reading compose files, and the work that adapters share."""

import asyncio
import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

import dsec
from dsec.integrations.shared import Once

compose = pytest.importorskip("dsec.integrations.inspect_ai.compose")

FULL = """\
version: "3"
x-common: &common
  init: true
  working_dir: /app
services:
  default:
    <<: *common
    build:
      context: ./image
      args: [VERSION=3.10, FROM_HOST]
    user: 1000
    env_file: more.env
    environment:
      VERSION: 3.10
      ANSWER: no
      PRICE: $$5 for ${WHO:-nobody} in C:\\new
      FROM_HOST:
      UNSET:
    deploy:
      resources:
        limits: {cpus: 0.5, memory: 2gb}
    healthcheck: {test: [CMD, "true"], interval: 1m30s}
    networks: [closed]
networks:
  closed: {internal: true}
"""


def read(text, variables=None):
    Path("compose.yaml").write_text(text)
    return compose.read(Path("compose.yaml").absolute(), variables or {})[1]


@pytest.mark.parametrize("encoding, newline", [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_file_means_the_same_however_it_was_saved(tmp_path, encoding, newline):
    for name, text in (("compose.yaml", FULL), (".env", "WHO=you\n"), ("more.env", "EXTRA=é\nANSWER=yes\n")):
        Path(name).write_text(text, encoding, newline=newline)
    name, service = compose.read(tmp_path / "compose.yaml", {"FROM_HOST": "h"})
    env = {"EXTRA": "é", "VERSION": "3.10", "ANSWER": "no", "PRICE": "$5 for you in C:\\new", "FROM_HOST": "h"}
    limits = {"cpu": 0.5, "memory": 2**31, "pids": None}
    assert service.options() == {**limits, "cwd": "/app", "user": "1000", "env": env, "network": []}
    assert (service.build.context, service.build.args) == (
        str(tmp_path / "image"),
        {"VERSION": "3.10", "FROM_HOST": "h"},
    )
    assert (name, service.healthcheck.argv, service.healthcheck.interval) == ("default", ["true"], 90)


@pytest.mark.parametrize(
    "lines, network",
    [("init: true", ["public"]), ("network_mode: none", []), ("x-dsec: {network: [pypi]}", ["pypi"])],
)
def test_the_network_is_what_docker_would_give_unless_rules_are_named(lines, network):
    assert read(f"services:\n  a:\n    image: x\n    {lines}\n").options()["network"] == network


def test_a_variable_in_the_extension_keeps_the_others():
    service = read("services: {a: {image: x, environment: [A=1, B=2], x-dsec: {env: {B: b}}}}")
    assert service.options()["env"] == {"A": "1", "B": "b"}


BOMB = "x-0: &a0 [x, x]\n" + "".join(f"x-{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))


@pytest.mark.parametrize(
    "text, cause",
    [
        ("services: {a: {image: x}, b: {image: y}}", "exactly one service, and this has a, b"),
        ("services: {a: {image: x, volumes: ['.:/app']}}", "services.a.volumes: dsec does not support"),
        ("services: {a: {image: x, privileged: true}}", "privileged"),
        ("services: {a: {image: x, network_mode: host}}", "network_mode"),
        ("services: {a: {image: x, mem_limit: lots}}", "mem_limit"),
        ("services: {a: {image: x, env_file: absent.env}}", "absent.env"),
        ("services: {a: {image: '${TAG:?name a tag}'}}", "name a tag"),
        ("{services: {a: {image: x, networks: [shut]}}, networks: {closed: {internal: true}}}", "shut is not under"),
        ("{services: {a: {image: x}}, networks: {default: {external: true}}}", "networks.default.external"),
        ("{services: {a: {image: x}}, networks: {default: {driver: none}}}", "networks.default.driver"),
        ("services: {a: {user: x}}", "an image or a build"),
        ("services: [", "line 1"),
        ("", "the file"),
        ("services: &a [*a]", "recursion"),
        pytest.param(BOMB, "100,000 values", id="aliases"),
        pytest.param("#" * 2**21, "at most", id="size"),
    ],
)
def test_what_cannot_be_honoured_is_named(text, cause):
    with pytest.raises(dsec.InvalidRequest, match=f"(?s)compose.yaml: .*{cause}"):
        read(text)


@settings(derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text("ab${}:-\\\"' \n"))
def test_text_stays_text_whether_escaped_or_from_a_variable(text):
    environment = {"A": text.replace("$", "$$"), "B": "${GIVEN}"}
    service = read(json.dumps({"services": {"a": {"image": "x", "environment": environment}}}), {"GIVEN": text})
    assert service.environment == {"A": text, "B": text}


def test_shared_work_runs_once_outlives_a_caller_and_is_tried_again_after_a_failure():
    once, runs = Once(), []

    async def work():
        runs.append(None)
        await asyncio.sleep(0.01)
        return 1 / (len(runs) - 1)

    async def main():
        with pytest.raises(ZeroDivisionError):
            await once.get("key", work)
        first, second = (asyncio.create_task(once.get("key", work)) for _ in range(2))
        await asyncio.sleep(0)
        first.cancel()
        return await second, await once.get("key", work)

    assert asyncio.run(main()) == (1, 1) and len(runs) == 2
