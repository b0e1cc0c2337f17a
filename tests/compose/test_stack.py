"""compose/, on a real Docker engine."""

import asyncio
import json
import sys
import tempfile
from pathlib import Path

import pytest
from testcontainers.compose import DockerCompose

import dsec
from benchmarks.harness.dockerd import private_docker
from tests.compose import engine
from tests.images.samples import busybox

URL = "tls://127.0.0.1:4222,tls://127.0.0.1:4223,tls://127.0.0.1:4224"

pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def daemon(tmp_path, monkeypatch):
    """The pid of an engine that has the image, and that `docker` now talks to."""
    plugins = tmp_path / "config/cli-plugins"
    plugins.parent.mkdir()
    plugins.symlink_to(Path(sys.prefix, "compose/bin"))  # where scripts/compose-install puts it, if the host has none
    monkeypatch.setenv("DOCKER_CONFIG", str(plugins.parent))
    monkeypatch.setenv("DOCKER_BUILDKIT", "0")
    if not engine.has_compose():
        pytest.skip("Docker Compose 2 is not installed")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as data, private_docker(Path(data)) as url:  # /tmp is often RAM
        monkeypatch.setenv("DOCKER_HOST", url)
        engine.build(pid := engine.daemon_pid(url), "dsec:local", tmp_path / "base")
        yield pid


@pytest.fixture
def stack(daemon):
    compose = DockerCompose(engine.ROOT / "compose")
    try:
        compose.start()
        yield compose
    finally:
        print(*compose.get_logs())
        compose.stop()


def read(stack, service, *command):
    return stack.exec_in_container(list(command), service)[0]


def test_sandboxes_run_on_both_nodes_and_outlast_a_control_host(daemon, stack, tmp_path):
    token = json.loads(read(stack, "control1", "dsec", "env", "--json"))["DSEC_TOKEN"]
    ca = read(stack, "control1", "cat", "/var/lib/dsec/ca.pem")
    (tmp_path / "busybox.tar").write_bytes(busybox())

    async def use():  # the sync client's thread is the whole process's, and is not on the engine's host
        async with dsec.AsyncClient(URL, token, ca=ca) as client:
            await client.images.add(tmp_path / "busybox.tar", "busybox")
            before = await client.create_many(8, "busybox")
            assert {(await sandbox.info()).node for sandbox in before} == {"node1", "node2"}
            jobs = [await sandbox.spawn("read word; echo $word $(cat /kept)") for sandbox in before]
            for sandbox in before:
                await sandbox.files.write("/kept", sandbox.id)

            engine.docker("kill", stack.get_container("control1").ID)

            for sandbox, job in zip(before, jobs, strict=True):
                await job.write("alive\n")
                assert (await job.wait()).stdout == f"alive {sandbox.id}\n"
            after = await client.create_many(4, "busybox")
            assert [(await sandbox.run("echo new")).stdout for sandbox in after] == ["new\n"] * 4
            return before + after

    sandboxes = engine.on_its_host(daemon, lambda: asyncio.run(use()))
    stack.start()
    assert set(read(stack, "control1", "dsec", "ps", "-q").split()) == {sandbox.id for sandbox in sandboxes}
