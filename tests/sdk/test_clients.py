import asyncio
import inspect
import multiprocessing
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import dsec
from dsec.blocking import Blocking


def test_the_async_client(cluster, tmp_path):
    async def main():
        async with dsec.AsyncClient(cluster.url, cluster.token) as client:
            async with client.create("python") as first, await client.create("python") as second:
                results = await asyncio.gather(*(box.run(f"echo {n}") for n in range(300) for box in (first, second)))
                assert [int(r.stdout) for r in results[::2]] == list(range(300))
                shell = await first.shell()
                assert (await shell.run("cd /tmp; echo a >f")).ok
                await first.files.download("/tmp/f", tmp_path / "f")
                process = await first.spawn("cat /tmp/f")
                assert [chunk.data async for chunk in process.stream()] == [b"a\n"]
            assert (await first.info()).state == (await second.info()).state == "ended"
            await (await asyncio.create_task(client.create())).stop()

    asyncio.run(main())


def test_one_async_client_in_one_loop_after_another(cluster):
    client = dsec.AsyncClient(cluster.url, cluster.token)
    sb = asyncio.run(client.create())
    assert asyncio.run(sb.run("echo 2")).stdout == "2\n"
    asyncio.run(sb.stop())


def test_the_sync_client_in_threads_a_running_loop_and_a_forked_child(client):
    with client.create() as sb:
        with ThreadPoolExecutor(16) as pool:
            assert list(pool.map(lambda n: int(sb.run(f"echo {n}").stdout), range(200))) == list(range(200))

        async def inside():
            return sb.run("echo loop").stdout

        assert asyncio.run(inside()) == "loop\n"
        child = multiprocessing.get_context("fork").Process(target=sb.run, args=("echo child >>/n",))
        child.start()
        child.join()
        assert sb.run("echo parent >>/n; cat /n").stdout == "child\nparent\n"


def test_every_async_method_has_its_sync_twin():
    assert dsec.Client
    for aio, twin in Blocking.twins.items():
        public = {name for name in vars(aio) if not name.startswith("_")} - {"listen"}
        assert public <= set(dir(twin)), twin
    assert "timeout" in inspect.signature(dsec.Sandbox.run).parameters


def test_no_cluster(cluster, monkeypatch, tmp_path):
    monkeypatch.delenv("DSEC_URL", raising=False)
    monkeypatch.setenv("DSEC_HOME", str(tmp_path))
    with pytest.raises(dsec.InfrastructureError, match="dsec up"):
        dsec.Client()
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(dsec.InfrastructureError, match="no cluster answers"):
            dsec.Client(f"nats://127.0.0.1:{unused.getsockname()[1]}", cluster.token)


def test_a_wrong_token(cluster):
    with pytest.raises(dsec.PermissionDenied, match="token"):
        dsec.Client(cluster.url, "default.wrong")


def test_closing_a_client_stops_nothing(cluster, client):
    with dsec.Client(cluster.url, cluster.token) as brief:
        sb = brief.create()
    with pytest.raises(dsec.InvalidRequest, match="closed"):
        sb.run("true")
    with client.attach(sb.id) as again:
        assert again.run("true").ok


def test_a_program_that_never_closes_ends_quietly(cluster):
    code = "import dsec; sb = dsec.Client().create(idle_timeout=1); next(sb.spawn('yes').stream()); sb.stop()"
    done = subprocess.run([sys.executable, "-c", code], env=cluster.env, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_task_can_stop_its_sandbox_while_the_loop_shuts_down(cluster, client):
    async def main():
        async def hold():
            async with dsec.AsyncClient(cluster.url, cluster.token) as own, own.create(job="shutdown"):
                made.set()
                await asyncio.sleep(600)

        made = asyncio.Event()
        task = asyncio.create_task(hold())
        await made.wait()
        return task

    assert asyncio.run(main()).cancelled()
    assert client.list(job="shutdown") == []
