"""`docker://`, against Debian's docker-registry."""

import asyncio
import json
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import dsec
from benchmarks.harness.registry import Pusher, free_port
from dsec.sources import oci, registry as pulling
from dsec.sources.claims import claimed
from dsec.sources.names import DockerName
from dsec_schemas.wire import CHUNK
from tests.imagefs.archives import entry, tar
from tests.images.samples import ARCHITECTURE, Sample, busybox, digest, fresh, output, packed
from tests.waiting import eventually


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(pulling, "FIRST_PAUSE", 0.002)


def blob(layer):
    return digest(packed(layer))


def test_by_tag_and_by_digest(client, registry, name):
    pushed = Sample([busybox(), tar(entry("v", b"1"))], {"Env": ["K=v"]}).push(registry, f"team/{name}", "v1")
    seen = []
    by_tag = client.images.add(f"docker://{registry}/team/{name}:v1", name, progress=lambda *pair: seen.append(pair))
    assert output(client, name, "echo $K; cat /v") == "v\n1"
    assert seen == sorted(seen) and seen[-1][0] == seen[-1][1] > 0
    assert client.images.add(f"docker://{registry}/team/{name}@{pushed['digest']}").digest == by_tag.digest


@pytest.mark.parametrize("kind", [oci.INDEX, "application/vnd.docker.distribution.manifest.list.v2+json"])
def test_an_index_gives_the_clusters_platform(client, registry, name, kind):
    entries = []
    for architecture in ("s390x", ARCHITECTURE):
        sample = Sample([busybox()], {"Env": [f"A={architecture}"]}, architecture)
        entries.append(
            sample.push(registry, name, architecture) | {"platform": {"os": "linux", "architecture": architecture}}
        )
    Pusher(registry, name).manifest("latest", kind, manifests=entries)
    source = f"docker://{registry}/{name}"
    assert client.images.add(source).config.env == {"A": ARCHITECTURE}
    assert client.images.add(source, platform="linux/s390x").config.env == {"A": "s390x"}
    with pytest.raises(dsec.NotFound, match=f"only for linux/s390x, linux/{ARCHITECTURE}"):
        client.images.add(source, platform="riscv64")
    with pytest.raises(dsec.InvalidRequest, match="is for linux/s390x"):
        client.images.add(f"{source}:s390x")


def test_first_use_imports_once_for_every_client(cluster, registry, front, name):
    Sample([busybox(), layer := fresh()]).push(registry, name)
    source = f"docker://{front.address}/{name}"
    clients = [cluster.client() for _ in range(4)]
    with ThreadPoolExecutor(12) as pool:
        outputs = set(pool.map(lambda client: output(client, source, "cat /fresh"), clients * 3))
    assert len(outputs) == 1 and outputs.pop().encode() in layer
    assert cluster.cli("run", source, "--", "true").returncode == 0
    assert (front.count("/manifests/"), front.count(blob(layer))) == (1, 1)


def test_a_failed_first_use_is_shared_and_then_tried_again(cluster, client, registry, front, name):
    source = f"docker://{front.address}/{name}"

    async def crowd():
        async with dsec.AsyncClient(cluster.url, cluster.token) as aio:
            return await asyncio.gather(*(aio.create(source) for _ in range(20)), return_exceptions=True)

    assert {type(error) for error in asyncio.run(crowd())} == {dsec.NotFound}
    assert front.count("/manifests/") == 1
    assert [type(item) for item in client.create_many(2, source, return_exceptions=True)] == [dsec.NotFound] * 2
    Sample([busybox()]).push(registry, name)
    assert output(client, source, "echo ok") == "ok\n"


def test_a_create_gives_up_at_its_timeout(client, registry, front, name):
    Sample([busybox()]).push(registry, name)
    go = threading.Event()
    front.behave = lambda request: go.wait(30) and request.forward()
    with pytest.raises(dsec.InfrastructureError, match="for the import of"):
        client.create(f"docker://{front.address}/{name}", timeout=0.2)
    go.set()
    assert output(client, f"docker://{front.address}/{name}", "echo ok") == "ok\n"


def test_a_create_never_reads_a_path(client, tmp_path):
    with pytest.raises(dsec.NotFound, match=r"images\.add"):
        client.create(Sample([busybox()]).layout(tmp_path))


def test_a_shared_layer_is_fetched_once(client, registry, front, name):
    shared = fresh("shared", 2**20)
    for number in range(4):
        Sample([shared, fresh()]).push(registry, name, f"v{number}")
    images = client.images.add_many([f"docker://{front.address}/{name}:v{number}" for number in range(4)])
    assert [image.name[-2:] for image in images] == ["v0", "v1", "v2", "v3"]
    assert len({image.layers[0] for image in images}) == 1 and len({image.layers[1] for image in images}) == 4
    assert front.count(blob(shared)) == 1


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_list_resumes_after_an_interruption(cluster, client, registry, front, name, tmp_path, how):
    first, early, late = fresh(), fresh(), fresh()
    Sample([first]).push(registry, name, "one")
    Sample([early, late]).push(registry, name, "two")
    one, two = (f"docker://{front.address}/{name}:{tag}" for tag in ("one", "two"))
    (tmp_path / "list").write_bytes(f"\ufeff# tasks\r\n{one}\r\n\r\n  {two}\t{name}:short # named\r\n".encode())
    go = threading.Event()
    front.behave = lambda request: (blob(late) not in request.path or go.wait(30)) and request.forward()

    def converted(layer):
        return dsec.blocking.wait(client.images.aio.layers.find("test", digest(layer)))

    command = cluster.command("image", "import", "-j1", "-f", tmp_path / "list")
    with subprocess.Popen(command, env=cluster.env, stdout=subprocess.PIPE) as importing:
        eventually(lambda: front.count(blob(late)) and converted(early))
        importing.send_signal(how)
        front.behave = lambda request: request.forward()
        assert importing.wait(10) != 0
        go.set()
    printed = cluster.cli("image", "import", "-f", tmp_path / "list", check=True).stdout
    assert sorted(line.partition("@")[0] for line in printed.splitlines()) == [one, f"{name}:short"]
    assert [front.count(part) for part in ("/manifests/one", blob(first), blob(early), blob(late))] == [1, 1, 1, 2]


def test_a_list_goes_on_past_a_failure(cluster, registry, name):
    Sample([fresh()]).push(registry, name)
    done = cluster.cli("image", "import", f"docker://{registry}/{name}:absent", f"docker://{registry}/{name}")
    assert done.returncode == 125 and done.stdout.startswith(f"docker://{registry}/{name}@")
    assert f"{name}:absent: " in done.stderr and "1 of 2 images failed" in done.stderr


def test_refresh_follows_a_moved_tag(client, registry, name):
    sources = [f"docker://{registry}/{name}"]
    Sample([fresh()]).push(registry, name)
    (old,) = client.images.add_many(sources)
    Sample([fresh()]).push(registry, name)
    assert client.images.add_many(sources)[0].digest == old.digest
    assert client.images.add_many(sources, refresh=True)[0].digest != old.digest


@pytest.mark.parametrize("ranges", [True, False])
def test_a_broken_download_goes_on_where_it_broke(client, registry, front, name, ranges):
    Sample([layer := fresh(size=6 * CHUNK)]).push(registry, name)
    faults = [lambda request: request.reply(503), lambda request: None]
    faults += [lambda request: request.forward(cut=CHUNK + 1000, ranges=ranges)] * 2

    def behave(request):
        if blob(layer) in request.path and faults:
            return faults.pop(0)(request)
        return request.forward(ranges=ranges)

    front.behave = behave
    assert client.images.add(f"docker://{front.address}/{name}").size > 6 * CHUNK
    assert not faults and int(front.seen[-1][1]["Range"].removeprefix("bytes=").rstrip("-")) >= CHUNK


def test_a_rate_limit_is_waited_out_unless_it_is_long(client, registry, front, name):
    Sample([fresh()]).push(registry, name)
    refusals = [{"Retry-After": "1"}, *[{}] * pulling.ATTEMPTS]
    front.behave = lambda request: request.reply(429, headers=refusals.pop(0)) if refusals else request.forward()
    assert client.images.add(f"docker://{front.address}/{name}").layers and not refusals
    front.behave, front.seen = lambda request: request.reply(429, headers={"Retry-After": "21600"}), []
    with pytest.raises(dsec.QuotaExceeded, match="rate limit"):
        client.images.add(f"docker://{front.address}/{name}")
    assert len(front.seen) == 1


def test_a_registry_that_is_down_or_failing(client, front):
    with pytest.raises(dsec.InfrastructureError, match="Connection refused"):
        client.images.add(f"docker://127.0.0.1:{free_port()}/a")
    front.behave = lambda request: request.reply(502)
    with pytest.raises(dsec.InfrastructureError, match="answered 502"):
        client.images.add(f"docker://{front.address}/a")
    assert len(front.seen) == pulling.ATTEMPTS


@pytest.mark.parametrize("part", ["manifest", "config", "layer"])
def test_what_does_not_match_its_digest_is_refused(client, registry, front, name, part):
    sample = Sample([layer := fresh()], {"User": "1"})
    pushed = sample.push(registry, name)
    target = {"manifest": pushed["digest"], "config": digest(json.dumps(sample.config).encode()), "layer": blob(layer)}
    other = packed(tar(entry("a"))).ljust(len(packed(layer)), b"\0")
    change = (lambda body: other) if part == "layer" else lambda body: body + b" "
    front.behave = lambda request: request.forward(change=change) if target[part] in request.path else request.forward()
    with pytest.raises(dsec.InvalidRequest, match="its digest is"):
        client.images.add(f"docker://{front.address}/{name}@{pushed['digest']}", name)
    with pytest.raises(dsec.NotFound):
        client.images.get(name)


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("ubuntu", "docker.io/library/ubuntu:latest"),
        ("ubuntu:24.04", "docker.io/library/ubuntu:24.04"),
        ("index.docker.io/swebench/sweb.eval.x86_64.a__b-1", "docker.io/swebench/sweb.eval.x86_64.a__b-1:latest"),
        ("localhost/a", "localhost/a:latest"),
        ("[::1]:5000/a/b:V1", "[::1]:5000/a/b:V1"),
        (f"Ghcr.io/a:v1@sha256:{'0' * 64}", f"ghcr.io/a@sha256:{'0' * 64}"),
    ],
)
def test_names(text, meant):
    assert str(DockerName.parse(text)) == meant


@pytest.mark.parametrize(
    "text", ["", "Ubuntu", "a/../b", "a b", "a:", "a?x=1", "user:pw@host.io/a", "a@sha256:12", "a\n"]
)
def test_bad_names(text):
    with pytest.raises(dsec.InvalidRequest, match="not a Docker name"):
        DockerName.parse(text)


def test_plain_http_is_for_loopback_and_listed_hosts(monkeypatch):
    monkeypatch.setenv(pulling.INSECURE, "a.example:5000, b.example")
    assert all(map(pulling.allows_http, ["localhost:5000", "127.0.0.2", "[::1]:1", "a.example:5000", "b.example"]))
    assert not any(map(pulling.allows_http, ["a.example", "localhost.example", "127.0.0.1.example", "10.0.0.1"]))


def test_a_request_that_imports_nothing_waits_for_whoever_does(cluster, add, name):
    """As one that is sent straight to the bus does."""

    async def scenario():
        async with dsec.AsyncClient(cluster.url, cluster.token) as aio:
            async with claimed(aio.images.layers, late := f"oci:{name}"):
                waiting = asyncio.Event()
                creating = asyncio.ensure_future(aio.create(late, on_wait=lambda why: late in why and waiting.set()))
                await waiting.wait()
                await aio.images.tag(image, late)
            async with await creating as sandbox:
                return (await sandbox.run("echo ok")).stdout

    image = add()
    assert asyncio.run(scenario()) == "ok\n"


def test_an_import_outlives_a_restart_of_imagefs(start_cluster, registry, front, name):
    def behave(request):
        if blob(layer) in request.path and front.count(blob(layer)) == 1:
            cluster.kill("imagefs")
        request.forward()

    cluster, front.behave = start_cluster(), behave
    Sample([layer := fresh()]).push(registry, name)
    source = f"docker://{front.address}/{name}"
    assert output(cluster.client(), "python", "cat /fresh", layers=[source]).encode() in layer
    assert front.count(blob(layer)) == 2
