"""The nats-server that several hosts get keeps what it acknowledged, and an older one is refused."""

import asyncio
import contextlib
import itertools
import re
import statistics
import subprocess
import sys

import nats
import pytest
from nats.js.api import StreamConfig

from dsec_cluster import ClusterError, control, doctor, programs, server_program
from dsec_cluster.charter import patiently
from dsec_cluster.state import Options
from tests.network.lab import Network

SERVERS = {f"s{number}": f"10.9.7.{number}" for number in (1, 2, 3)}
STREAMS = [f"S{number}" for number in range(6)]


def serve(stack, host, name, directory):
    host.run("echo 3 >/proc/sys/net/ipv4/tcp_retries2")  # so that a route ends after seconds, and not minutes
    routes = {other: f"nats://{address}:6222" for other, address in SERVERS.items()}
    command = [server_program.recent(programs.SEARCH_PATH), "-js", "-n", name, "-sd", directory / name]
    command += ["-l", directory / f"{name}.log", "--cluster_name", "test", "--cluster", routes.pop(name)]
    server = stack.enter_context(subprocess.Popen([*host.enter[:-1], *command, "--routes", ",".join(routes.values())]))
    stack.callback(server.kill)


def test_every_replica_holds_what_was_acknowledged_while_its_leader_was_cut_off(tmp_path):
    """On 2.9.10 the old leader keeps what it was sent meanwhile, in place of what the others acknowledged."""
    assert server_program.recent(programs.SEARCH_PATH), server_program.remedy()
    acknowledged, numbers = {stream: [] for stream in STREAMS}, itertools.count()

    async def publish(streams, stream):
        while True:
            with contextlib.suppress(TimeoutError, nats.errors.Error):
                await streams.publish(stream, text := b"<message %d>" % next(numbers))
                acknowledged[stream].append(text)
            await asyncio.sleep(0.15)

    async def progress():
        before = {stream: len(texts) for stream, texts in acknowledged.items()}
        while any(len(acknowledged[stream]) < count + 20 for stream, count in before.items()):
            await asyncio.sleep(0.1)

    def dropped(name):
        return (tmp_path / f"{name}.log").read_text().count("Router connection closed")

    def missing():
        lacks = {}
        for name, stream in itertools.product(SERVERS, STREAMS):
            blocks = b"".join(path.read_bytes() for path in tmp_path.glob(f"{name}/**/streams/{stream}/msgs/*.blk"))
            if lost := set(acknowledged[stream]) - set(re.findall(rb"<message \d+>", blocks)):
                lacks[name, stream] = len(lost)
        return lacks

    async def story():
        async with contextlib.AsyncExitStack() as later, asyncio.timeout(90):
            clients = [await later.enter_async_context(await nats.connect(one)) for one in SERVERS.values()]
            contexts, leaders = [client.jetstream(timeout=1) for client in clients], []
            for stream in STREAMS:
                config = StreamConfig(name=stream, num_replicas=3)
                leaders.append((await patiently(lambda it=config: contexts[0].add_stream(it), 60)).cluster.leader)
            tasks = [asyncio.create_task(publish(*pair)) for pair in itertools.product(contexts, STREAMS)]
            await progress()
            leader = statistics.mode(filter(None, leaders))
            drops = dropped(leader)
            with network.cut(SERVERS[leader], [address for name, address in SERVERS.items() if name != leader]):
                while dropped(leader) < drops + 2:
                    await asyncio.sleep(0.1)
                await progress()
            await progress()
            for task in tasks:
                task.cancel()
        for _ in range(60):
            await asyncio.sleep(0.5 * bool(missing()))

    with contextlib.ExitStack() as stack:
        network = Network(stack)
        for name, address in SERVERS.items():
            serve(stack, network.host(address), name, tmp_path)
        network.host("10.9.7.9").call(asyncio.run, story())
        assert not missing()


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Stand-ins that only say their version, on a host that has no other."""

    def write(place, version):
        (path := tmp_path / place / "nats-server").parent.mkdir()
        path.write_text(f"#!/bin/sh\necho nats-server: v{version}\n")
        path.chmod(0o755)
        return str(path)

    monkeypatch.setattr(programs, "SEARCH_PATH", str(tmp_path / "sbin"))
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    return write


@pytest.mark.parametrize("options", [Options(nodes=0, servers=3), Options(nodes=0, peers="c0,c1,c2")])
@pytest.mark.parametrize("version", ["2.9.10", "2.10.9", "unknown"])
def test_an_old_server_is_refused_only_as_one_of_several(install, tmp_path, version, options):
    install("sbin", version)
    doctor.require(node=False, server=True)
    with pytest.raises(ClusterError, match=r"2\.10\.27 or newer.*make nats"):
        control.up(tmp_path / "home", options, True, None)
    assert not (tmp_path / "home").exists()


@pytest.mark.parametrize(("version", "place"), [("2.9.10", "libexec"), ("2.10.27", "sbin"), ("2.11.0-RC.1", "sbin")])
def test_the_hosts_own_server_is_preferred_if_it_is_recent(install, version, place):
    paths = {"sbin": install("sbin", version), "libexec": install("libexec", "2.10.27")}
    assert server_program.recent(programs.SEARCH_PATH) == paths[place]
