"""`dsec loadgen`: its shapes, traces and guard, and short loads on a real cluster."""

import asyncio
import json
import statistics
import subprocess

import pytest
from hypothesis import given, settings, strategies as st

import dsec
from dsec import loadgen
from dsec.loadgen import Arrival, guard
from tests.waiting import eventually

TRACE = "at,count,life,job\n10,2,0.5,a\n10.5,1,,b\n"
ARRIVALS = [Arrival(0, 2, 0.5, job="a"), Arrival(0.5, 1, job="b")]


def run(cluster, *arguments, code=0):
    done = cluster.cli("loadgen", *arguments, "--json")
    assert done.returncode == code, done.stdout[:1000] + done.stderr
    return json.loads(done.stdout)


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(1, 500), st.integers(1, 20), st.integers(1, 100))
def test_every_shape_offers_its_rate_and_is_never_ahead_of_it(rate, seconds, batch):
    for load in (loadgen.steady(rate, seconds, batch=batch), loadgen.paper(rate, seconds, scale=0.01, seed=batch)):
        before = 0
        for arrival in load.arrivals:
            assert arrival.size > 0 and arrival.at == pytest.approx(before / rate)
            before += arrival.size
        assert before == rate * seconds


def test_jobs_have_the_sizes_of_the_paper():
    sizes = [arrival.size for arrival in loadgen.paper(5000, 1000).arrivals]
    assert statistics.median(sizes) == pytest.approx(2528, rel=0.1) and max(sizes) <= 32_000
    assert statistics.quantiles(sizes, n=100)[98] == pytest.approx(16_388, rel=0.25)


@pytest.mark.parametrize(
    "text",
    [
        TRACE,
        "\ufeff" + TRACE.replace("\n", "\r\n\r\n"),
        TRACE.replace(",", ";").replace("at;", " At ;") + ";;;\n",
        '\ufeff{"at": 10.5, "job": "b"}\r\n{"AT": 10, "count": 2, "life": 0.5, "job": "a"}',
        "job,at,count,life\na,2026-05-01 10:00:00,2,0.5\nb,2026-05-01T12:00:00.5+02:00",
    ],
)
def test_a_trace_as_people_save_it(tmp_path, text):
    (path := tmp_path / "trace").write_bytes(text.encode())
    assert loadgen.trace(path).arrivals == ARRIVALS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no requests"),
        (TRACE.encode("utf-16"), "not UTF-8"),
        (b"1,2\n", "a header must come first"),
        (b"at,cuont\n1,2\n", "line 2: it has a column 'cuont'"),
        (b"at;life\n1;0,5\n", "line 2: life"),
        (b"at\n#N/A\n1\n", "line 2: at"),
        (b"at\nnan\n", "line 2: at"),
        (b"at\n0\n1700000000000\n", "is `at` in seconds"),
        (b"[" * 100_000, "one JSON object"),
    ],
    ids=range(9),
)
def test_a_bad_trace(tmp_path, content, message):
    (path := tmp_path / "trace").write_bytes(content)
    with pytest.raises(dsec.InvalidRequest, match=message):
        loadgen.trace(path)


def test_a_dry_run_prints_a_trace(cluster, tmp_path):
    (path := tmp_path / "trace").write_text(TRACE)
    path.write_text(cluster.cli("loadgen", "trace", path, "--dry-run", check=True).stdout)
    assert loadgen.trace(path).arrivals == ARRIVALS


def test_the_ramp_holds_a_burst_until_a_step_runs():
    async def check():
        ramp = guard.Ramp()
        assert await ramp.take(5000) == 100
        more = asyncio.create_task(ramp.take(4900))
        for _ in range(90):
            await asyncio.sleep(0)
            assert not more.done()
            ramp.started()
        assert await more == 400

    asyncio.run(check())


def test_a_simulated_burst_and_its_export_as_a_trace(cluster, client, tmp_path):
    plot, export = tmp_path / "burst.png", tmp_path / "events.jsonl"
    report = run(cluster, "burst", 600, "--batch", 200, "--simulate", 6, "--job", "burst", "--plot", plot)
    assert (report["v"], report["nodes"], report["node_count"], report["requests"]) == (1, "simulated", 6, 3)
    assert report["started"] == report["create"]["count"] == report["timeline"][-1]["started"] == 600
    assert plot.read_bytes().startswith(b"\x89PNG") and client.list(job="burst") == []

    cluster.cli("events", "--job", "burst", "--export", export, check=True)
    assert [arrival.size for arrival in loadgen.trace(export).arrivals if arrival.size > 1] == [200] * 3
    assert "Trace load on 2 simulated nodes" in cluster.cli("loadgen", "trace", export, "--simulate", 2).stdout


def test_a_steady_load_on_real_nodes(cluster, client):
    report = run(cluster, "steady", "-r", 10, "-d", 1, "--life", 0.1, "--command", "true", "--job", "steady")
    assert (report["nodes"], report["node_count"], report["command"]["count"]) == ("real", 1, 10)
    assert report["seconds"] >= 0.9 and report["stop"]["count"] >= 1 and client.list(job="steady") == []


def test_failures_are_counted(cluster):
    full = run(cluster, "paper", "-r", 5, "-d", 1, "--simulate", 1, "--capacity", 3, "--timeout", 2, code=1)
    assert full["started"] + full["failures"]["create: InfrastructureError"]["count"] == 5
    assert run(cluster, "burst", 2, "--command", "exit 3", code=1)["failures"]["command"]["count"] == 2


def test_the_guard_ends_a_load_and_leaves_nothing(cluster, client, monkeypatch):
    async def offer():
        async with dsec.AsyncClient(cluster.url, cluster.token) as own:
            return await loadgen.offer(own, loadgen.steady(10, 4), job="guarded")

    monkeypatch.setattr(guard, "CEILING", 0)
    report = asyncio.run(offer())
    assert report.stopped_early.startswith("memory") and report.started < 40 and not report.ok
    assert client.list(job="guarded") == []


def test_an_interrupted_load_leaves_nothing(cluster, client):
    command = cluster.command("loadgen", "steady", "-r", 4, "-d", 10, "--job", "interrupted")
    with subprocess.Popen(command, env=cluster.env) as process:
        try:
            eventually(lambda: len(client.list(job="interrupted")) >= 3)
        finally:
            process.terminate()
    assert process.returncode == 143
    eventually(lambda: not client.list(job="interrupted"))
