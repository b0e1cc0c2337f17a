"""One contract for every kind of store."""

import random
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.harness import s3_server
from dsec_imagefs import check
from dsec_imagefs.stores import Span, open_store
from dsec_schemas.errors import InvalidRequest
from dsec_schemas.fields import new_id
from tests.imagefs.usrbio_stand_in import Binding

DATA = random.Random(0).randbytes(12_000_000)


@pytest.fixture(scope="module")
def s3_url(tmp_path_factory):
    if not (weed := s3_server.find_weed()):
        pytest.skip("needs SeaweedFS's `weed`, or micromamba to install it")
    with s3_server.running(weed, tmp_path_factory.mktemp("s3")) as url:
        yield url


@pytest.fixture(autouse=True)
def keys(monkeypatch):
    for name, value in s3_server.KEYS.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def binding(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "hf3fs_fuse.io", stand_in := Binding(tmp_path))
    yield stand_in
    assert not stand_in.registered


@pytest.fixture(params=["directory", "3fs by POSIX", "3fs by a USRBIO stand-in", "s3"])
def url(request, tmp_path):
    if request.param == "s3":
        return request.getfixturevalue("s3_url")
    if "USRBIO" in request.param:
        request.getfixturevalue("binding")
    return f"{'3fs://' if '3fs' in request.param else ''}{tmp_path}/store"


def test_spans_come_back_in_order_from_many_threads(url):
    store, folder = open_store(url), new_id()
    store.prepare(folder)
    objects = {f"{folder}/a": DATA, f"{folder}/b": DATA[::-1]}
    for key, data in objects.items():
        store.put(key, data)

    def read(seed):
        choose = random.Random(seed)
        spans = [
            Span(choose.choice(list(objects)), choose.randrange(10**7), choose.randint(1, 9000)) for _ in range(40)
        ]
        spans.append(Span(f"{folder}/a", seed, 10**7))
        return store.read(spans) == [objects[key][offset : offset + length] for key, offset, length in spans]

    with ThreadPoolExecutor(6) as threads:
        assert all(threads.map(read, range(6)))


def test_a_span_past_the_end_is_short(url):
    store, key = open_store(url), f"{new_id()}/a"
    store.prepare(key.partition("/")[0])
    store.put(key, b"0123456789")
    assert store.read([Span(key, 7, 100), Span(key, 50, 10)]) == [b"789", b""]


def test_listing_and_deleting(url):
    store, folder = open_store(url), new_id()
    assert store.sizes(folder) == {}
    for key in (f"{folder}/a.0", f"{folder}/a.index", f"{folder}x/other"):
        store.prepare(key.partition("/")[0])
        store.put(key, b"abc")
    store.delete(f"{folder}/a.0")
    store.delete(f"{folder}/a.0")
    assert store.sizes(folder) == {f"{folder}/a.index": 3}
    with pytest.raises(FileNotFoundError):
        store.read([Span(f"{folder}/a.index", 0, 1), Span(f"{folder}/a.0", 0, 1)])


def test_the_check_passes_and_leaves_nothing(url, capsys):
    assert check.main(url) == 0
    assert "MB/s" in capsys.readouterr().out
    assert open_store(url).sizes("check") == {}


def test_usrbio_reads_are_batched_and_recover_from_an_error(tmp_path, binding):
    store = open_store(f"3fs://{tmp_path}/store")
    store.prepare("f")
    store.put("f/a", DATA)
    spans = [Span("f/a", offset * 1000, 1) for offset in range(20)]
    binding.failing = True
    with pytest.raises(OSError, match="Input/output"):
        store.read(spans)
    binding.failing = False
    assert store.read(spans) == [DATA[span.offset : span.offset + 1] for span in spans]
    assert binding.batches == [20, 20]
    with pytest.raises(InvalidRequest, match="not on a 3FS mount"):
        open_store(f"3fs://{tmp_path.parent}/elsewhere")


def test_an_absent_store_is_not_an_absent_object(s3_url, tmp_path):
    for url in (str(tmp_path), s3_url.replace("s3://", "s3://absent-")):
        with pytest.raises(OSError, match=r"mounted|bucket does not exist") as raised:
            open_store(url).read([Span("f/a", 0, 1)])
        assert not isinstance(raised.value, FileNotFoundError)


def test_the_check_names_what_is_wrong(s3_url, tmp_path, monkeypatch, capsys):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        closed = f"s3://layers?endpoint=http://127.0.0.1:{silent.getsockname()[1]}"
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
        causes = {s3_url: "403", closed: "127.0.0.1", "ftp://x": "not ftp", f"3fs://{tmp_path}/no/x": "mounted"}
        for url, cause in causes.items():
            assert check.main(url) == 1
            assert cause in capsys.readouterr().out


def test_a_cluster_runs_on_s3(s3_url, start_cluster, tmp_path):
    cluster = start_cluster("--store", s3_url, env=s3_server.KEYS)
    client = cluster.client()
    (tmp_path / "data").write_bytes(DATA)
    client.images.add(tmp_path, "data", at="/in")
    with client.create("python", layers=["data"]) as sandbox:
        assert sandbox.run("cat /in/data").stdout_bytes == DATA
    client.images.remove("data")
    assert client.images.gc() > len(DATA)
    assert not list(cluster.home.glob("store/*"))
