"""Lazy reads, the cache, faults and gc, on clusters that the tests may harm."""

import base64
import contextlib
import hashlib
import os
import random
import re
import shutil
import signal
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import dsec
from dsec_imagefs import chunks
from tests import host
from tests.conftest import temporary
from tests.imagefs.archives import entry, symlink, tar
from tests.waiting import eventually

MB = 10**6
BUSYBOX = [
    entry("bin/busybox", Path(shutil.which("busybox")).read_bytes(), mode=0o755),
    *(symlink(f"bin/{name}", "busybox") for name in ("sh", "sha256sum", "ls", "cat", "true")),
]


def size(directory):
    total = 0
    for path in directory.rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size if path.is_file() else 0
    return total


def flip(path, offset):
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)


class Data:
    """An image of files /data/0, /data/1, ... of 2 MB of noise each, over busybox."""

    def __init__(self, cluster, client, name, count=8, seed=None, **options):
        self.cluster, self.client, self.name, self.options = cluster, client, name, options
        noise = random.Random(seed or name)
        self.files = [noise.randbytes(2 * MB) for _ in range(count)]
        before = set(cluster.home.glob("store/*/*"))
        self.add()
        self.objects = {path.suffix: path for path in set(cluster.home.glob("store/*/*")) - before}

    def add(self):
        path = self.cluster.home.parent / f"{self.name}.tar"
        path.write_bytes(tar(*(entry(f"data/{number}", data) for number, data in enumerate(self.files))))
        self.info = self.client.images.add(path, self.name, **self.options)

    def sandbox(self):
        return self.client.create("busybox", layers=[self.name])

    def check(self, sandbox, *numbers, **options):
        result = sandbox.run(f"cat {' '.join(f'/data/{number}' for number in numbers)} | sha256sum", **options)
        expected = hashlib.sha256(b"".join(self.files[number] for number in numbers)).hexdigest()
        assert (result.stdout[:64], result.stderr) == (expected, "")


def with_busybox(cluster):
    client = cluster.client()
    (cluster.home.parent / "busybox.tar").write_bytes(tar(*BUSYBOX))
    client.images.add(cluster.home.parent / "busybox.tar", "busybox")
    client.images.prefetch("busybox")
    return client


@pytest.fixture(scope="module")
def cluster(request):
    with temporary(request.session, env={"DSEC_STORE_TIMEOUT": 3, "DSEC_MAX_LAYER_SIZE": "200MB"}) as own:
        own.up()
        yield own


@pytest.fixture(scope="module")
def client(cluster):
    return with_busybox(cluster)


@pytest.fixture
def data(cluster, client, request):
    return Data(cluster, client, request.node.name[-40:].strip("_"))


def test_only_what_is_read_is_fetched(cluster, data):
    before = size(cluster.home / "cache")
    with data.sandbox() as sandbox:
        assert len(sandbox.run("ls -l /data").stdout.splitlines()) == 9
        assert size(cluster.home / "cache") - before < MB / 10
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda _: data.check(sandbox, 1), range(4)))
    assert 1.5 * MB < size(cluster.home / "cache") - before < 9 * MB


def test_layers_share_chunks_in_the_store_and_the_cache(cluster, client, data):
    client.images.prefetch(data.name)
    stored, cached = size(cluster.home / "store"), size(cluster.home / "cache")
    longer = Data(cluster, client, "longer", count=9, seed=data.name)
    with longer.sandbox() as sandbox:
        longer.check(sandbox, *range(9))
    assert 2 * MB < size(cluster.home / "store") - stored < 2.2 * MB
    assert size(cluster.home / "cache") - cached < 2.2 * MB


def test_an_absent_store_is_the_platforms_fault_until_it_returns(cluster, data):
    with data.sandbox() as sandbox:
        data.check(sandbox, 7)
        (cluster.home / "store").rename(cluster.home / "away")
        try:
            data.check(sandbox, 7)
            assert sandbox.run("ls -lR /data").ok
            with pytest.raises(dsec.InfrastructureError, match="timed out while reads"):
                sandbox.run("cat /data/0", timeout=0.5)
            with pytest.raises(dsec.InfrastructureError, match="cannot read the layer store"):
                sandbox.run("cat /data/3 || true")
        finally:
            (cluster.home / "away").rename(cluster.home / "store")
        data.check(sandbox, 0, 3)


def test_an_unmounted_store_takes_no_writes_and_is_not_damaged(cluster, client, data):
    store = cluster.home / "store"
    with data.sandbox() as sandbox:
        store.rename(cluster.home / "away")
        store.mkdir()
        try:
            with pytest.raises(dsec.InfrastructureError, match="is it mounted"):
                Data(cluster, client, "misplaced", count=1)
            with pytest.raises(dsec.InfrastructureError, match="is it mounted"):
                sandbox.run("cat /data/3")
            assert not list(store.iterdir())
        finally:
            shutil.rmtree(store)
            (cluster.home / "away").rename(store)
    objects = set(store.glob("*/*"))
    data.add()
    assert set(store.glob("*/*")) == objects


def test_a_store_that_hangs_is_given_up(data):
    blob = data.objects[".0"]
    with data.sandbox() as sandbox:
        blob.rename(blob.with_name("aside"))
        os.mkfifo(blob)  # opening it blocks
        try:
            with pytest.raises(dsec.InfrastructureError, match="does not answer"):
                sandbox.run("cat /data/0")
        finally:
            os.close(os.open(blob, os.O_RDWR))
            blob.with_name("aside").rename(blob)
        data.check(sandbox, 0)


def test_a_corrupt_chunk_is_never_served_and_adding_again_repairs_it(data):
    flip(data.objects[".0"], 3 * MB)
    with data.sandbox() as sandbox:
        data.check(sandbox, 0, 2)
        with pytest.raises(dsec.InfrastructureError, match="corrupt"):
            sandbox.run("cat /data/1")
        data.add()
        data.check(sandbox, 1)


def test_a_corrupt_cache_is_fetched_again(cluster, client, data):
    before = set(cluster.home.glob("cache/*/*/*"))
    client.images.prefetch(data.name)
    fetched = sorted(set(cluster.home.glob("cache/*/*/*")) - before)
    assert len(fetched) >= 8 * 16
    for number, path in enumerate(fetched):
        flip(path, 100) if number % 2 else os.truncate(path, number)
    with data.sandbox() as sandbox:
        data.check(sandbox, *range(8))


def test_reads_wait_through_a_restart_of_the_fetcher(cluster, data):
    with data.sandbox() as sandbox, ThreadPoolExecutor(1) as thread:
        cluster.kill("imagefs", sig=signal.SIGSTOP)
        reading = thread.submit(data.check, sandbox, *range(8))
        try:
            eventually(lambda: list(cluster.home.glob(f"run/*/health/{data.info.layers[0]}.stalled")))
            assert sandbox.run("ls -l /data").ok
        finally:
            cluster.kill("imagefs")
        reading.result()


def test_reads_and_tags_outlast_a_restart_of_the_bus(cluster, client, data):
    with data.sandbox() as sandbox:
        cluster.kill("nats")
        data.check(sandbox, 0)
    assert client.images.tag(data.name, "after-the-restart").digest == data.info.digest


def test_an_upload_survives_a_restart(cluster, client):
    killed = []

    def kill_once(done, total):
        if done > 5 * MB and not killed:
            killed.append(cluster.kill("imagefs"))

    data = Data(cluster, client, "interrupted", progress=kill_once)
    with data.sandbox() as sandbox:
        data.check(sandbox, *range(8))
    assert killed


def test_when_the_fuse_process_dies_its_sandboxes_are_lost_and_new_ones_work(cluster, data):
    old = data.sandbox()
    mark = next(cluster.home.glob("run/*/health/fuse"))
    started = mark.read_text()
    host.kill(cluster, "dsec_imagefs.fuse")
    eventually(lambda: mark.read_text() != started)
    with pytest.raises(dsec.SandboxLost):
        old.run("cat /data/0")
    with data.sandbox() as sandbox:
        data.check(sandbox, 0)


def test_a_refused_archive_leaves_nothing_in_the_store(cluster, client, tmp_path):
    (tmp_path / "a").write_bytes(random.Random(0).randbytes(40 * MB))
    with open(tmp_path / "b", "wb") as file:
        file.truncate(10**12)
    before = size(cluster.home / "store")
    with pytest.raises(dsec.InvalidRequest, match="DSEC_MAX_LAYER_SIZE"):
        client.images.add(tmp_path, "bomb")
    eventually(lambda: size(cluster.home / "store") == before)


def test_gc_spares_what_a_tag_a_sandbox_or_an_import_needs(cluster, client):
    client.images.gc()
    unused, running = Data(cluster, client, "unused"), Data(cluster, client, "running")
    lender = Data(cluster, client, "lender")
    freed = []

    def collect_once(done, total):
        if done > 10 * MB and not freed:
            freed.append(cluster.cli("image", "gc", check=True).stdout)

    with running.sandbox() as sandbox:
        for data in (unused, running, lender):
            client.images.remove(data.name)
        borrower = Data(cluster, client, "borrower", count=9, seed="lender", progress=collect_once)
        client.images.gc()
        assert freed and not any(path.exists() for path in [*unused.objects.values(), lender.objects[".index"]])
        running.check(sandbox, *range(8))
    with borrower.sandbox() as sandbox:
        borrower.check(sandbox, *range(9))
    assert 16 * MB < client.images.gc() < 17 * MB


def test_the_cache_keeps_to_its_limit_and_may_be_deleted_while_down(start_cluster):
    cluster = start_cluster(env={"DSEC_CACHE_SIZE": "6MB"}, seeded=False)
    data = Data(cluster, with_busybox(cluster), "large", count=16)
    with pytest.raises(dsec.QuotaExceeded, match="DSEC_CACHE_SIZE"):
        data.client.images.prefetch("large")
    data.check(data.sandbox(), *range(16))
    eventually(lambda: size(cluster.home / "cache") <= 6 * MB)
    cluster.down()
    shutil.rmtree(cluster.home / "cache")
    cluster.up()
    data.client = cluster.client()
    data.check(data.sandbox(), *range(16))


def profiled(cluster, layer):
    """Bytes of the layer that a run has so far reported reading."""
    log = b"".join(path.read_bytes() for path in cluster.home.glob("nats/**/*.blk"))
    bitmaps = re.findall(rb'"layer":"%b","run":"[^"]*","bitmap":"([^"]*)"' % layer.encode(), log)
    counts = [int.from_bytes(zlib.decompress(base64.b64decode(bitmap))).bit_count() for bitmap in bitmaps]
    return max(counts, default=0) * chunks.MAX_SIZE


def test_two_nodes_share_tags_first_uses_and_what_first_runs_read(start_cluster, tmp_path):
    cluster = start_cluster("--nodes", "2", seeded=False)
    client = with_busybox(cluster)
    for version in range(12):
        (tmp_path / "v").write_text(str(version))
        digest = client.images.add(tmp_path, "moving").digest
        assert [client.images.get("moving").digest for _ in range(4)] == [digest] * 4

    data = Data(cluster, client, "profiled", count=16)
    caches = sorted(cluster.home.glob("cache/*"))
    before = [size(cache) for cache in caches]
    assert min(before) > MB / 2  # busybox was prefetched on both
    with data.sandbox() as first:
        data.check(first, 5)
        eventually(lambda: profiled(cluster, data.info.layers[0]) >= 2 * MB)
        for sandbox in client.create_many(8, "busybox", layers=["profiled"]):
            sandbox.stop()
    eventually(lambda: all(1.9 * MB < size(cache) - old < 12 * MB for cache, old in zip(caches, before, strict=True)))

    indexes = len(list(cluster.home.glob("store/*/*.index")))
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(lambda number: client.create("python", labels={"n": str(number)}).stop(), range(6)))
    assert len(list(cluster.home.glob("store/*/*.index"))) == indexes + 1
