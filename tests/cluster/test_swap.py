"""`dsec up --swap`."""

import shutil
from pathlib import Path

import pytest

from tests.waiting import eventually

HOLD = "import sys, time; heap = [str(n) for n in range(800_000)]; print(flush=True); input(); print(heap[-1])"


def swaps(cluster):
    return [line for line in Path("/proc/swaps").read_text().splitlines() if cluster.home.parent.name in line]


def test_a_pause_frees_the_heap_and_the_file_goes_even_after_a_crash(start_cluster):
    cluster = start_cluster("--swap", "256MiB")
    assert (len(swaps(cluster)), cluster.status()["swap"]) == (1, 256 << 20)
    sandbox = cluster.client().create()
    process = sandbox.spawn(["python3", "-c", HOLD])
    next(process.stream())
    assert sandbox.pause() > 40 << 20
    process.write("\n")
    assert process.wait().stdout == "\n799999\n"
    sandbox.pause()
    cluster.kill("supervisor")
    cluster.down()
    assert (swaps(cluster), (cluster.home / "run").exists()) == ([], False)


def test_a_waiting_server_is_reclaimed_unasked_and_a_latency_one_is_spared(start_cluster):
    client = start_cluster("--swap", "256MiB", env={"DSEC_RECLAIM_AFTER": 1}).client()
    spared, sandbox = client.create(qos="latency"), client.create()
    servers = [each.spawn(["python3", "-c", HOLD]) for each in (spared, sandbox)]
    for server in servers:
        next(server.stream())
    eventually(lambda: client.top().busiest[sandbox.id].memory < 10 << 20, 60)
    assert client.top().busiest[spared.id].memory > 40 << 20
    servers[1].write("\n")
    assert servers[1].wait().stdout == "\n799999\n"


@pytest.mark.parametrize("mishap", ["deleted", "moved"])
def test_the_file_goes_with_its_home(start_cluster, mishap):
    cluster = start_cluster("--swap", "16MiB", seeded=False)
    assert swaps(cluster)
    if mishap == "moved":
        cluster.home.rename(cluster.home.with_name("elsewhere"))
    else:
        shutil.rmtree(cluster.home, ignore_errors=True)
    eventually(lambda: not swaps(cluster) and not list(cluster.home.parent.glob("*/run/swap")), 60)


def test_a_size_that_cannot_work_is_refused(new_cluster):
    cluster = new_cluster()
    for size, code, cause in [("lots", 2, "a size is"), ("16", 2, "give a unit"), ("9000TiB", 1, "fill the disk")]:
        done = cluster.cli("up", "--detach", "--swap", size)
        assert (done.returncode, cause in done.stderr) == (code, True), done.stderr
    assert (swaps(cluster), cluster.status()["running"]) == ([], False)
