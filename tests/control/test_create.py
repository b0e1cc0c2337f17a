import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import dsec
from tests.waiting import eventually


def test_create_list_attach_stop(client):
    boxes = client.create_many(20, job="listing", labels={"k": "v"}, memory="1GB")
    assert [box.id for box in client.list(job="listing")] == [box.id for box in boxes]
    assert len(client.list(labels={"k": "v"})) == 20
    info = client.attach(boxes[3].id).info()
    assert (info.state, info.limits.memory, info.job, list(info.digests)) == ("running", 10**9, "listing", ["python"])
    for left, box in enumerate(boxes):
        box.stop()
        assert len(client.list(job="listing")) == 19 - left
    assert (boxes[0].info().state, boxes[0].info().ending) == ("ended", "stopped")
    with pytest.raises(dsec.NotFound, match="ended"):
        client.attach(boxes[0].id)


def test_a_key_gives_the_same_sandbox_until_it_is_used(client):
    options = {"job": "keys", "key": "task 1.2/*"}
    with ThreadPoolExecutor(8) as pool:
        boxes = list(pool.map(lambda _: client.create(**options), range(8)))
    assert len({box.id for box in boxes}) == 1
    with pytest.raises(dsec.KeyInUse, match="another memory"):
        client.create(**options, memory="1GiB")
    with client.create(**options | {"job": "other"}) as other:
        assert other.id != boxes[0].id
    boxes[0].run("true")
    for _ in range(2):
        with pytest.raises(dsec.KeyInUse, match="used"):
            client.create(**options)
        boxes[0].stop()


def test_a_batch_with_a_key(client):
    first, second = (client.create_many(3, job="batch", key="k") for _ in range(2))
    assert [(box.id, box.key) for box in first] == [(box.id, f"k/{n}") for n, box in enumerate(second)]
    for box in first:
        box.stop()


@pytest.mark.parametrize(("key", "state"), [(None, "ended"), ("kept", "paused")])
def test_an_exception_keeps_only_a_sandbox_with_a_key(client, key, state):
    with pytest.raises(ZeroDivisionError), client.create(key=key) as sb:
        raise ZeroDivisionError
    assert sb.info().state == state
    sb.stop()


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"image": "no-such-image"}, dsec.NotFound, "no-such-image"),
        ({"layers": ["no-such-layer"]}, dsec.NotFound, "no-such-layer"),
        ({"image": "a.*.>"}, dsec.NotFound, r"a\.\*"),
        ({"memory": "lots"}, dsec.InvalidRequest, "memory.*lots"),
        ({"memory": 5}, dsec.InvalidRequest, "memory"),
        ({"memroy": "1GiB"}, dsec.InvalidRequest, "memroy"),
        ({"cpu": float("nan")}, dsec.InvalidRequest, "cpu"),
        ({"job": "a.b"}, dsec.InvalidRequest, "job.*dots"),
        ({"job": "*"}, dsec.InvalidRequest, "wildcards"),
        ({"env": {"A=B": "c"}}, dsec.InvalidRequest, "env"),
        ({"env": {"A": "\ud800"}}, dsec.InvalidRequest, "(?i)unicode|surrogate"),
        ({"env": {"A": "x" * 2_000_000}}, dsec.InvalidRequest, "at most"),
        ({"env": {"A": "\U0001f600" * 200_000}}, dsec.InvalidRequest, "at most"),
        ({"cwd": "/etc/passwd"}, dsec.InvalidRequest, "/etc/passwd"),
        ({"network": ["http://x"]}, dsec.InvalidRequest, "network"),
        ({"memory": "900TiB"}, dsec.InvalidRequest, "no node could ever.*memory"),
        ({"cpu": 4000}, dsec.InvalidRequest, "no node could ever.*cpu"),
        ({"backend": "wasm"}, dsec.InvalidRequest, "backend"),
        ({"node_labels": {"gpu": "yes"}}, dsec.InvalidRequest, "no node could ever.*gpu"),
    ],
)
def test_bad_input(client, options, error, cause):
    with pytest.raises(error, match=cause):
        client.create(**{"job": "bad"} | options)
    with pytest.raises(error, match=cause):
        client.create_many(3, **{"job": "bad"} | options)
    assert not client.list(job="bad")


def test_bad_ids(client):
    with pytest.raises(dsec.NotFound, match="nothing"):
        client.attach("nothing")
    with pytest.raises(dsec.InvalidRequest, match="wildcards"):
        client.attach(">")


def test_errors_can_be_returned(client):
    assert [type(item) for item in client.create_many(2, "absent", return_exceptions=True)] == [dsec.NotFound] * 2
    assert client.create_many(0) == []


def test_events(client):
    with client.create(env={"TOKEN": "hunter2"}) as sb:
        pass
    events = [event for event in client.events(sandbox=sb.id) if event["type"] != "waiting"]
    assert [event["type"] for event in events] == ["admitted", "assigned", "started", "ended"]
    assert "hunter2" not in str(events)
    following = client.events(after=events[-1]["sequence"], follow=True)
    with client.create() as later:
        assert next(event for event in following if later.id in event.get("ids", []))["type"] == "assigned"


class TestAFullCluster:
    @pytest.fixture
    def small(self, start_cluster):
        return start_cluster("--nodes", "2", "--max-sandboxes", "2")

    def test_queueing(self, small):
        client = small.client()
        held = client.create_many(4)
        assert sorted(box.info().node for box in held) == ["n0", "n0", "n1", "n1"]

        with pytest.raises(dsec.InfrastructureError, match=r"waited 1 s for room.*at most 2"):
            client.create_many(2, timeout=1)
        with pytest.raises(dsec.InvalidRequest, match="ever"):
            client.create(memory="900TiB")
        assert len(client.list()) == 4

        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(client.create, job="queued")
            (queued,) = eventually(lambda: client.list(job="queued"))
            eventually(lambda: "room" in queued.info().detail)
            queued.stop()
            with pytest.raises(dsec.NotFound, match="before it started"):
                waiting.result()

        async def give_up():
            async with dsec.AsyncClient(small.url, small.token) as impatient:
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(impatient.create_many(50), 0.3)

        asyncio.run(give_up())
        assert len(client.list()) == 4

        held.pop().stop()
        with pytest.raises(dsec.InfrastructureError, match="waited"):
            client.create_many(2, timeout=0.5)
        assert len(client.list()) == 3

    def test_a_burst_drains_and_holds_up_nobody(self, small):
        client, done, single = small.client(), [], threading.Event()

        def burst():
            for box in client.create_each(60, job="burst"):
                done.append(single.is_set())
                assert box.run("true").ok
                box.stop()

        with ThreadPoolExecutor() as pool:
            work = pool.submit(burst)
            eventually(lambda: done)
            client.create(job="single").stop()
            single.set()
            work.result()
        assert len(done) == 60 and done[30]
