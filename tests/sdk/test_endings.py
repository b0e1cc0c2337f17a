"""A program that ends in the middle of a call ends quietly."""

import asyncio
import gc
import subprocess
import sys

import pytest

from dsec import blocking

UNFINISHED = """
import asyncio, gc, sys, dsec

async def inside(sandbox):
    async with sandbox:
        await sandbox.run("sleep 60")

async def main():
    global blocks
    client = dsec.AsyncClient(*sys.argv[1:])
    first, second = await client.create_many(2)
    print(first.id, second.id)
    await first.run("truncate -s 30M /tmp/large")
    await anext(blocks := first.files.stream("/tmp/large"))
    works = [first.run("sleep 60"), inside(second)]
    tasks = [asyncio.create_task(work) for work in works]
    while (await first.run("grep -qs ^sleep /proc/*/comm")).exit_code:
        pass

asyncio.run(main())
gc.collect()
"""


def test_an_event_loop_ends_with_a_client_open(cluster, client):
    done = subprocess.run(
        [sys.executable, "-c", UNFINISHED, cluster.url, cluster.token], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    first, second = done.stdout.split()
    with client.attach(first) as sandbox:
        assert sandbox.run("while grep -qs ^sleep /proc/*/comm; do :; done", timeout=10).ok
    assert client.info(second).state == "ended"


@pytest.mark.parametrize("moment", ["before it is handed over", "once it is handed over", "once it has failed"])
def test_an_interrupted_call_ends_its_work_and_logs_nothing(monkeypatch, caplog, moment):
    loop, ended = blocking._loop(), []

    async def work():
        try:
            await asyncio.sleep(0 if moment == "once it has failed" else 60)
        finally:
            ended.append(True)
            raise ValueError("its own failure")

    class Interrupting:
        """A stand-in for the loop, which raises where a signal's handler could."""

        create_task = loop.create_task

        def call_soon_threadsafe(self, callback):
            self.call_soon_threadsafe = loop.call_soon_threadsafe
            if moment != "before it is handed over":
                loop.call_soon_threadsafe(callback)
                asyncio.run_coroutine_threadsafe(asyncio.sleep(0.01), loop).result()
            raise KeyboardInterrupt

    monkeypatch.setattr(blocking, "_loop", Interrupting)
    with pytest.raises(KeyboardInterrupt):
        blocking.wait(coroutine := work())
    gc.collect()
    assert coroutine.cr_frame is None and bool(ended) == (moment != "before it is handed over")
    assert caplog.text == ""
