import os
import shutil

import docker
import pytest

from benchmarks.harness.dockerd import private_docker
from benchmarks.harness.registry import private_registry
from tests.images.front import Front
from tests.images.samples import Sample, busybox


@pytest.fixture(autouse=True)
def no_login(tmp_path, monkeypatch):
    """Neither this user's logins, nor any registry but ours."""
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path / "docker"))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("https_proxy", "http://127.0.0.1:1")
    for name in ("REGISTRY_AUTH_FILE", "XDG_RUNTIME_DIR", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def name():
    return f"t{os.urandom(5).hex()}"


@pytest.fixture
def add(client, tmp_path, name):
    """`add(*layers, **settings)` imports busybox with these on top."""

    def add_image(*layers, **settings):
        return client.images.add(Sample([busybox(), *layers], settings).layout(tmp_path / "layout"), name).name

    return add_image


@pytest.fixture(scope="session")
def storage(tmp_path_factory):
    if not shutil.which("docker-registry"):
        pytest.skip("docker-registry is not installed")
    return tmp_path_factory.mktemp("registry")


@pytest.fixture(scope="session")
def registry(storage):
    with private_registry(storage) as address:
        yield address


@pytest.fixture
def front(registry):
    with Front(registry) as server:
        yield server


@pytest.fixture(scope="session")
def daemon_url(tmp_path_factory):
    with private_docker(directory := tmp_path_factory.mktemp("docker")) as url:
        yield url
    shutil.rmtree(directory)


@pytest.fixture
def engine(daemon_url, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", daemon_url)
    client = docker.DockerClient(daemon_url)
    yield client
    client.close()
