"""Pools under load and under faults, on clusters of their own."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import dsec
from dsec import connection
from tests import host
from tests.waiting import eventually


def cells(cluster):
    """The cgroups of the cluster's pools' containers, by their node."""
    own = Path(f"/proc/{cluster.service('lifecycle')['pid']}/cgroup").read_text().rpartition("0::")[2].strip()
    unified = next(path for path in map(Path, ("/sys/fs/cgroup/unified", "/sys/fs/cgroup")) if path.exists())
    return list((unified / own.lstrip("/")).parent.glob("*/n*/normal/*/*.*/"))


def pids(cell):
    return [int(pid) for path in cell.glob("*/cgroup.procs") for pid in path.read_text().split()]


def test_under_overload_calls_queue_and_pools_then_shrink(start_cluster):
    cluster = start_cluster(env={"DSEC_MAX_CALLS": 4})
    client, other = cluster.client(), cluster.client()
    code = "import time\ndef f(): began = time.time(); time.sleep(0.5); return began, time.time()"
    with ThreadPoolExecutor() as threads:
        batch = threads.submit(client.call_many, [code] * 64, function="f", timeout=2)
        eventually(lambda: len(cells(cluster)) == 4)
        assert other.call("").ok and not batch.done()  # pools take turns
        other.close()
        results = batch.result()
    assert all(result.completed and result.duration < 2 for result in results)
    assert max(result.queued for result in results) > 7
    spans = [result.value for result in results]
    assert max(sum(began <= moment < ended for began, ended in spans) for moment, _ in spans) == 4
    assert client.list() == []
    eventually(lambda: len(cells(cluster)) == 1)
    client.close()
    eventually(lambda: not cells(cluster))


def test_a_crowded_pool_spreads_to_other_nodes(start_cluster):
    cluster = start_cluster("--nodes", "2", env={"DSEC_MAX_CALLS": 1})
    results = cluster.client().call_each(iter(lambda: "import time; time.sleep(0.1)", None), concurrency=12)
    eventually(lambda: next(results)[1].ok and len({cell.parts[-4] for cell in cells(cluster)}) == 2)
    results.close()


def test_crowded_cases_spread_too(start_cluster):
    cluster = start_cluster("--nodes", "2", env={"DSEC_MAX_CALLS": 1})
    client = cluster.client()

    def crowd():
        list(threads.map(client.call_cases, ["import time; time.sleep(0.2)"] * 6, [[""]] * 6))
        return len({cell.parts[-4] for cell in cells(cluster)}) == 2

    with ThreadPoolExecutor(6) as threads:
        eventually(crowd)


def test_a_retry_does_not_run_a_call_again(client, monkeypatch):
    request, replies = connection.Link.request, []

    async def lose_the_first_reply(link, subject, payload, timeout):
        reply = await request(link, subject, payload, timeout)
        if subject.endswith(".start"):
            replies.append(reply)
            if len(replies) == 1:
                raise connection.Unanswered("the test lost it")
        return reply

    monkeypatch.setattr(connection.Link, "request", lose_the_first_reply)
    result = client.call("import os; print(os.urandom(16).hex())")
    assert len(replies) == 2 and len(result.stdout) == 33 and result.stdout_bytes in replies[0]


def test_a_fault_of_the_platform_is_an_error_and_the_next_call_works(start_cluster):
    cluster = start_cluster()
    client = cluster.client()

    def kill_the_interpreter():
        (cell,) = cells(cluster)
        pid = next(pid for pid in pids(cell) if b"python3" in Path(f"/proc/{pid}/cmdline").read_bytes())
        with open(os.pidfd_open(pid), "rb") as pidfd:
            assert pid > 1 and pid in pids(cell)
            signal.pidfd_send_signal(pidfd.fileno(), signal.SIGKILL)

    def kill_the_keeper():
        host.kill(cluster, "dsec_nodeagent.keeper")

    with ThreadPoolExecutor() as threads:
        for fault in (kill_the_interpreter, kill_the_keeper):
            call = threads.submit(client.call, "import os; os.execvp('sleep', ['sleep', '7775'])", timeout=120)
            eventually(lambda: host.running("7775"))
            fault()
            with pytest.raises(dsec.InfrastructureError):
                call.result()
            eventually(lambda: not host.running("7775"))
            assert client.call("print(1)").stdout == "1\n"
            time.sleep(0.2)

    kill_the_keeper()
    time.sleep(1.1)
    assert client.call("print(2)").stdout == "2\n"
