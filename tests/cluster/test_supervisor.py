"""`dsec up` and `dsec down`, on real clusters."""

import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from dsec_cluster.supervisor import back_off
from tests.waiting import eventually

SERVICES = ["nats", "lifecycle", "placement", "projects", "rollouts", "gateway", "imagefs", "nodeagent"]


def processes(status):
    """The supervisor, and every process in the cluster's cgroups."""
    pids = {status["supervisor"]}
    for top in status["cgroups"].values():
        for procs in Path(top).rglob("cgroup.procs"):
            pids.update(map(int, procs.read_text().split()))
    return pids


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def loop_devices(home):
    """Those backed by a file that is, or was before its mount went, in this home."""
    found = []
    for backing in Path("/sys/block").glob("loop*/loop/backing_file"):
        try:
            if str(home) in backing.read_text():
                found.append(backing)
        except OSError:
            continue
    return found


def assert_gone(cluster, status, pids):
    assert [pid for pid in pids if alive(pid)] == []
    assert [top for top in status["cgroups"].values() if os.path.exists(top)] == []
    assert str(cluster.home) not in Path("/proc/self/mountinfo").read_text()
    assert loop_devices(cluster.home) == []
    assert not (cluster.home / "run").exists()
    assert cluster.status() == {
        "running": False,
        "abandoned": False,
        "home": str(cluster.home),
        "services": [],
    }


def make_busy(cluster):
    for sandbox in cluster.client().create_many(3, "python"):
        assert sandbox.run("setsid sleep 600 >/dev/null 2>&1 & echo up").stdout == "up\n"


def test_each_service_is_restarted_and_sandboxes_live_on(start_cluster):
    cluster = start_cluster()
    client = cluster.client()
    sandbox = client.create("python")
    sandbox.run("echo kept >/f; sleep 600 & echo $! >/pid")
    for name in SERVICES:
        cluster.kill(name)
        assert sandbox.run("kill -0 $(cat /pid) && cat /f").stdout == "kept\n", name
        with client.create("python") as fresh:
            assert fresh.run("echo ok").stdout == "ok\n", name
    status = cluster.status()
    assert {item["name"]: item["restarts"] for item in status["services"]} == dict.fromkeys(SERVICES, 1)
    assert status["url"] == cluster.url


def test_a_service_that_keeps_dying_waits_longer_but_not_for_ever():
    waits = [back_off(deaths) for deaths in range(1, 5000)]
    assert waits[0] == 0 and waits[1] > 0
    assert waits == sorted(waits) and waits[-1] == 5


def test_down_leaves_nothing_and_up_brings_the_same_address_back(start_cluster):
    cluster = start_cluster("--nodes", "2")
    make_busy(cluster)
    status, access = cluster.status(), (cluster.url, cluster.token)
    assert [item["node"] for item in status["services"] if item["name"] == "nodeagent"] == ["n0", "n1"]
    assert str(cluster.home) not in Path("/proc/self/mountinfo").read_text()
    pids = processes(status)
    assert len(pids) > len(status["services"]) + 6
    cluster.down()
    assert_gone(cluster, status, pids)
    assert "No cluster is running" in cluster.cli("down", check=True).stdout
    cluster.up()
    assert (cluster.url, cluster.token) == access
    with cluster.client().create("python") as sandbox:
        assert sandbox.run("echo ok").stdout == "ok\n"


def test_up_and_down_clear_away_what_a_killed_supervisor_left(start_cluster):
    cluster = start_cluster()
    make_busy(cluster)
    pids = processes(cluster.status())
    cluster.kill("supervisor")
    assert cluster.status()["abandoned"]
    cluster.up()
    assert [pid for pid in pids if alive(pid)] == []

    make_busy(cluster)
    status = cluster.status()
    pids = processes(status)
    cluster.kill("supervisor")
    cluster.down()
    assert_gone(cluster, status, pids)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_a_cluster_in_the_foreground(new_cluster, number):
    cluster = new_cluster()
    with subprocess.Popen(cluster.command("up"), env=cluster.env, stdout=subprocess.PIPE, text=True) as up:
        try:
            assert "ready" in up.stdout.readline()
            status = cluster.status()
            pids = processes(status)
        finally:
            up.send_signal(number)
    assert up.returncode == 0
    assert_gone(cluster, status, pids)


def test_ctrl_c_during_the_start_leaves_nothing(new_cluster):
    cluster = new_cluster()
    with subprocess.Popen(cluster.command("up", "-d"), env=cluster.env, stderr=subprocess.PIPE, text=True) as up:
        while not (cluster.home / "logs/nodeagent-n0.log").exists():
            assert up.poll() is None
            time.sleep(0.005)
        tops = json.loads((cluster.home / "cluster.json").read_text())["cgroups"]
        up.send_signal(signal.SIGINT)
        assert up.stderr.read() == "dsec: stopped while starting\n"
    assert_gone(cluster, {"cgroups": tops}, [])


def test_a_service_that_cannot_start_is_named_with_its_log(new_cluster):
    cluster = new_cluster(env={"DSEC_NODE_TIMEOUT": "soon"})
    failed = cluster.cli("up", "--detach")
    assert failed.returncode == 1
    assert "exited with 1" in failed.stderr and "node_timeout" in failed.stderr
    assert_gone(cluster, {"cgroups": {}}, [])


def test_homes_run_side_by_side_whatever_their_path(cluster, client, start_cluster, tmp_path):
    other = start_cluster(home="a b,c:d\\e'\"$f é/" + "long" * 50)
    assert other.url != cluster.url and other.token != cluster.token
    with client.create("python") as ours:
        with other.client().create("python") as theirs:
            assert theirs.run("echo ok").stdout == "ok\n"
            assert ours.id not in other.cli("ps").stdout
        other.down()

        # A copy of a running cluster's record gives no power over that cluster.
        shutil.copy(cluster.home / "cluster.json", tmp_path)
        cluster.cli("down", env={"DSEC_HOME": str(tmp_path)}, check=True)
        assert ours.run("echo ok").stdout == "ok\n"


def test_a_second_up_changes_nothing(cluster):
    before = cluster.status()
    assert "already running" in cluster.cli("up", "--detach", check=True).stdout
    refused = cluster.cli("up", "--detach", "--nodes", "3")
    assert refused.returncode == 1 and "with other options" in refused.stderr
    assert cluster.status()["supervisor"] == before["supervisor"]


def test_the_supervisor_can_fork_safely(cluster):
    assert len(os.listdir(f"/proc/{cluster.status()['supervisor']}/task")) == 1


def test_doctor_names_what_is_missing_and_the_remedy(cluster, tmp_path):
    assert "MISSING" not in cluster.cli("doctor", "--store", tmp_path, check=True).stdout
    sick = cluster.cli("doctor", env={"PATH": str(tmp_path)})
    assert sick.returncode == 1 and "MISSING catatonit: apt install catatonit" in sick.stdout
    refused = cluster.cli("up", env={"PATH": str(tmp_path), "DSEC_HOME": str(tmp_path / "home")})
    assert "apt install catatonit" in refused.stderr and not (tmp_path / "home").exists()


def test_a_cluster_whose_home_is_deleted_stops_by_itself(start_cluster):
    cluster = start_cluster()
    status = cluster.status()
    pids = processes(status)
    shutil.rmtree(cluster.home, ignore_errors=True)  # the cluster removes its sockets as it goes
    eventually(lambda: not alive(status["supervisor"]), 60)
    shutil.rmtree(cluster.home, ignore_errors=True)  # what a service wrote during the first pass
    assert_gone(cluster, status, pids)
