"""Each part of a home is a tmpfs in a private mount namespace. It is filled by shrinking it to what it holds."""

import contextlib
import functools
import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import dsec
from tests import host
from tests.conftest import temporary
from tests.faults.hosts import busybox
from tests.imagefs.archives import entry, tar
from tests.network.lab import Namespace
from tests.waiting import eventually

PARTS = {"node": "", "bus": "nats", "cache": "cache", "store": "store"}


class Disks:
    def __init__(self, namespace, cluster):
        self._namespace, self.cluster, self._home = namespace, cluster, cluster.home
        for path in PARTS.values():
            namespace.run(f"mkdir -p {self._home / path}; mount -t tmpfs -o size=8g,mode=700 disk {self._home / path}")
        command = cluster.command
        cluster.command = lambda *args: [*namespace.enter, *command(*args)]
        cluster.home = Path(f"/proc/{namespace.pid}/root{self._home}")

    def _resize(self, part, size):
        return self._namespace.run(f"mount -o remount,size={size} {self._home / PARTS[part]}")

    @contextlib.contextmanager
    def full(self, part):
        path = self.cluster.home / PARTS[part]
        usage = os.statvfs(path)
        self._resize(part, (usage.f_blocks - usage.f_bfree) * usage.f_frsize + (4 << 20))
        with contextlib.suppress(OSError), open(path / "filler", "wb", buffering=0) as filler:
            while True:
                filler.write(bytes(4096))
        try:
            yield
        finally:
            (path / "filler").unlink()
            self._resize(part, "8g")


@pytest.fixture(scope="module")
def disks(request):
    with contextlib.ExitStack() as stack:
        namespace = Namespace(stack, network=False)
        made = Disks(namespace, stack.enter_context(temporary(request.session)))
        made.cluster.up()
        yield made


@pytest.fixture(scope="module")
def client(disks, tmp_path_factory):
    opened = disks.cluster.client()
    opened.images.add(busybox(tmp_path_factory.mktemp("image")), "busybox")
    return opened


def noise(client, directory, name):
    data = random.Random(name).randbytes(1 << 20)
    (directory / name).write_bytes(tar(entry("noise", data)))
    client.images.add(directory / name, name)
    return data


def test_a_full_store_refuses_an_image_and_serves_the_others(disks, client, tmp_path):
    with disks.full("store"):
        with pytest.raises(dsec.QuotaExceeded, match=r"layer store.*free"):
            noise(client, tmp_path, "late")
        with client.create("busybox") as sandbox:
            assert sandbox.run("echo up").stdout == "up\n"
    noise(client, tmp_path, "late")


def test_a_full_cache_fails_no_read(disks, client, tmp_path):
    data = noise(client, tmp_path, "cold")
    for path in disks.cluster.home.glob("cache/*/*/*"):
        path.unlink()
    with disks.full("cache"), client.create("busybox", layers=["cold"]) as sandbox:
        assert sandbox.files.read("/noise") == data


def test_a_full_node_takes_no_sandbox_and_owns_up_to_lost_writes(disks, client):
    writer, reader = client.create_many(2, "busybox", memory="32MiB")
    with disks.full("node"):
        with pytest.raises(dsec.InfrastructureError, match="disk was full"):
            writer.run("dd if=/dev/urandom of=/large bs=1M count=60; echo done")  # more than its memory can keep
        assert reader.run("echo up").stdout == "up\n"
        refusal = functools.partial(client.create_many, 1, "busybox", timeout=1, return_exceptions=True)
        eventually(lambda: "the disk is nearly full" in str(refusal()))
    with pytest.raises(dsec.SandboxLost, match="disk was full"):
        writer.run("true")
    writer.stop()
    with client.create("busybox") as sandbox:
        assert sandbox.run("echo up >/file; cat /file").stdout == "up\n"


def test_a_bus_with_a_full_disk_says_so_and_goes_on_when_there_is_room(disks, client, monkeypatch):
    monkeypatch.setattr(dsec.connection, "PATIENCE", 1)
    kept, stopped = client.create_many(2, "busybox")
    with ThreadPoolExecutor() as pool:
        with disks.full("bus"):
            eventually(lambda: "is full" in (disks.cluster.home / "logs/supervisor.log").read_text())
            disks.cluster.wait_ready("nats")
            with pytest.raises(dsec.InfrastructureError, match="streams is full"):
                client.create("busybox")
            monkeypatch.undo()
            running = pool.submit(kept.run, "echo once >>/list; cat /list")
            stopping = pool.submit(stopped.stop)
            eventually(lambda: not host.cgroups(stopped.id))
        assert running.result().stdout == "once\n"
        stopping.result()
    with client.create("busybox") as sandbox:
        assert sandbox.run("echo up").stdout == "up\n"
