"""Overcommit: classes, accounting, and a node that is short of memory."""

import os
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import dsec
from dsec_cluster.state import State
from dsec_nodeagent.container.cgroups import Group, Tree
from tests.waiting import eventually

MIB = 2**20


def hold(mebibytes, seconds):
    return ["python3", "-Sc", f"import time; x = b'x' * ({mebibytes} << 20); time.sleep({seconds})"]


def test_thread_pools_see_the_sandboxs_share(client):
    probe = "nproc; getconf _NPROCESSORS_ONLN; python3 -Sc 'import os; print(os.cpu_count())'"
    for cpu, seen in [(0.5, 1), (os.cpu_count(), os.cpu_count())]:
        with client.create(cpu=cpu) as sb:
            assert sb.run(probe).stdout.split() == [str(seen)] * 3


def test_a_sandbox_cannot_raise_its_priority(client):
    deadline = "chrt -d --sched-runtime 1000000 --sched-period 2000000 0 true"
    with client.create(qos="batch") as sb:
        for attempt in ("chrt -f 50 true", "chrt -r 1 true", deadline, "renice -n -1 $$", "ionice -c 1 true"):
            assert re.search("not permitted|denied", sb.run(attempt).stderr), attempt
        assert sb.run("cat /proc/self/oom_score_adj").stdout == "500\n"
        assert not sb.run("echo -1 >/proc/self/oom_score_adj").ok
        assert sb.run("ulimit -Hr; ulimit -He").stdout == "0\n0\n"
        assert sb.run("nice -n 5 chrt -b 0 true").ok


def test_a_page_cache_that_fills_the_limit_is_no_shortage_of_the_sandboxs_own(cluster, client):
    """Or a later kill for the host's sake would pass for its own `oom`."""
    tree = Tree({key: Path(top, "sandboxes") for key, top in State.load(cluster.home).cgroups.items()}, "n0")
    with client.create(memory="64MiB") as sb:
        (path,) = Path(tree.unified).glob(f"*/*/{sb.id}")
        group = Group(tree, str(path.relative_to(tree.unified)))
        assert not group.reached_memory_limit()
        assert sb.run("head -c 100M /dev/zero >/big && cat /big >/dev/null").ok
        assert not group.reached_memory_limit()
        assert sb.run(hold(128, 0)).status == "oom"
        assert group.reached_memory_limit()


def test_shares_follow_class_then_job(client):
    """All are held to one CPU, so that they compete on any host."""
    spin = "renice -n -20 $$; taskset -c 0 sh -c 'while :; do :; done' &"
    crowd, few, batch = (
        client.create_many(count, job=f"share-{name}", qos=qos)
        for name, count, qos in [("crowd", 12, "normal"), ("few", 1, "normal"), ("batch", 4, "batch")]
    )

    def used():
        return [client.top().jobs[f"share-{name}"].cpu_seconds for name in ("crowd", "few", "batch")]

    try:
        for sb in batch + crowd + few:
            sb.run(spin)
        before = used()
        eventually(lambda: used()[0] - before[0] > 0.5, 120)
        many, one, idle = (now - then for now, then in zip(used(), before, strict=True))
        assert one > many / 3 and idle < many / 5
    finally:
        for sb in batch + crowd + few:
            sb.stop()


def test_accounting(client, cluster):
    with client.create(job="counted") as sb, client.create(job="counted"):
        sb.spawn(hold(40, 300))
        sb.run("head -c 20000000 /dev/zero >/f; sync /f")
        eventually(lambda: sb.info().usage.memory > 55 * MIB)
        usage, top = sb.info().usage, client.top(job="counted")
        assert (usage.pids, usage.disk // 10**6) == (1, 20) and usage.cpu_seconds > 0
        assert list(top.jobs) == ["counted"] and top.jobs["counted"].sandboxes == 2
        assert next(iter(top.busiest)) == sb.id
        eventually(lambda: client.top().nodes["n0"].usage.memory > 40 * MIB)
        assert sb.id in cluster.cli("top", "--once", check=True).stdout
        sb.pause()
        assert sb.info().usage and sb.info().state == "paused"
    assert sb.info().usage is None


def test_sandboxes_share_their_layers_page_cache(client):
    read = "cat /usr/bin/python3.* /usr/bin/git /usr/bin/perl | wc -c"
    with client.create() as first, client.create() as second:
        size = int(first.run(read).stdout)
        second.run(read)
        assert size > 5 * MIB and second.info().usage.memory < size / 4


@pytest.fixture(scope="module")
def small(request):
    from tests.conftest import temporary

    with temporary(request.session, env={"DSEC_NODE_MEMORY": "400MiB"}) as cluster:
        cluster.up()
        yield cluster.client()


def test_limits_are_overcommitted_until_memory_is_really_short(small):
    boxes = small.create_many(16, memory="390MiB", job="over")
    hog = boxes[0].spawn(hold(330, 300))
    eventually(lambda: not small.top().nodes["n0"].room and small.top().nodes["n0"].usage.memory > 330 * MIB)
    with pytest.raises(dsec.InfrastructureError, match="memory is short"):
        small.create(memory="64MiB", timeout=0.5)
    hog.kill()
    small.create(memory="64MiB", job="over")
    small.job("over").stop()


def test_a_kill_for_the_nodes_sake_is_our_failure(small):
    boxes = small.create_many(2, memory="300MiB", job="killed")
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(sb.run, hold(250, 3)) for sb in boxes]
    small.job("killed").stop()
    failures = [run.exception() for run in runs if run.exception()]
    assert all(run.exception() or run.result().ok for run in runs)
    assert all(isinstance(error, dsec.InfrastructureError) for error in failures)
    assert failures or "SwapTotal:             0" not in Path("/proc/meminfo").read_text()


def test_so_is_the_kill_of_a_background_process(small):
    server, other = small.create_many(2, memory="300MiB", job="background")
    server.run(f"{shlex.join(hold(280, 300))} &")
    eventually(lambda: server.info().usage.memory > 280 * MIB)
    assert other.run(hold(150, 0)).ok
    if not server.info().usage.pids:  # with swap there may have been no need
        with pytest.raises(dsec.InfrastructureError, match="node ran out"):
            server.run("true")
    assert server.run("true").ok
    small.job("background").stop()


def test_batch_work_is_paused_before_anything_is_killed(small):
    boxes = small.create_many(4, memory="200MiB", qos="batch", job="benched")
    with ThreadPoolExecutor() as pool:
        assert all(pool.map(lambda sb: sb.run(hold(91, 2.5)).ok, boxes))
    paused = [event for sb in boxes for event in small.events(sandbox=sb.id) if event["type"] == "paused"]
    small.job("benched").stop()
    assert 0 < len(paused) < 8
