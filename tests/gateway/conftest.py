"""The shared cluster's gateway. Unless told otherwise E2B's SDKs call E2B's cloud, so every test here tells them."""

import json
import os
from urllib.parse import urlsplit

import httpx
import pytest
from e2b import Sandbox


@pytest.fixture(scope="session")
def settings(cluster):
    return json.loads(cluster.cli("env", "--json", check=True).stdout)


@pytest.fixture(autouse=True)
def only_loopback(settings, monkeypatch):
    for name in list(os.environ):
        if name.startswith("E2B_") or name.lower() in ("http_proxy", "https_proxy", "all_proxy"):
            monkeypatch.delenv(name)
    for name in ("E2B_API_URL", "E2B_SANDBOX_URL", "E2B_API_KEY"):
        monkeypatch.setenv(name, settings[name])
    assert {urlsplit(os.environ[name]).hostname for name in ("E2B_API_URL", "E2B_SANDBOX_URL")} == {"127.0.0.1"}


@pytest.fixture
def http(settings, only_loopback):
    headers = {"X-API-Key": settings["E2B_API_KEY"]}
    with httpx.Client(base_url=settings["DSEC_HTTP_URL"], headers=headers, timeout=90, trust_env=False) as made:
        yield made


@pytest.fixture
def create(only_loopback):
    made = []

    def create(*args, **options):
        made.append(Sandbox.create(*args, **options))
        return made[-1]

    yield create
    for sandbox in made:
        sandbox.kill()


@pytest.fixture
def sandbox(create):
    return create()
