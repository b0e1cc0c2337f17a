"""Lifecycle's parts on a bus of their own, in orders of events that a whole cluster meets only by chance."""

import asyncio
import json
import subprocess
import time

import nats
import pytest

from dsec_common import consumer
from dsec_common.bus import Away
from dsec_common.event_log import append
from dsec_lifecycle import retention
from dsec_lifecycle.history import History
from dsec_lifecycle.journal import Journal
from dsec_lifecycle.queries import Queries
from dsec_lifecycle.roots import Roots
from dsec_nodeagent import orders
from dsec_schemas import events, streams, subjects, wire
from dsec_schemas.checkpoints import parts
from dsec_schemas.images import Resolve, Resolved
from dsec_schemas.sandboxes import Spec, Wait
from dsec_schemas.state import MOST_JOINED, State
from tests.waiting import eventually

ABOUT = {"project": "p", "batch": "00ab"}


@pytest.fixture
def on_the_bus(tmp_path):
    command = ["nats-server", "-js", "-sd", tmp_path, "-a", "127.0.0.1", "-p", "-1", "--ports_file_dir", tmp_path]

    def address():
        text = "".join(path.read_text() for path in tmp_path.glob("*.ports"))
        return text and json.loads(text)["nats"]

    async def run(scenario):
        async with await nats.connect(address()) as bus:
            for config in streams.configs(1 << 20):
                await bus.jetstream().add_stream(config)
            async with asyncio.timeout(30):
                await scenario(bus, bus.jetstream())

    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            eventually(address)
            yield lambda scenario: asyncio.run(run(scenario))
        finally:
            server.kill()


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


async def deaf_owner(bus):
    """It owns shard 0, and hears no more of the log."""
    journal = Journal(bus)
    journal.adopt(0)
    await until(lambda: journal.owned)
    await journal.owned[0].unfollow()
    return journal


def test_a_request_that_is_put_off_outlasts_the_trimming(on_the_bus):
    async def scenario(bus, stream):
        received = asyncio.Queue()
        await consumer.share(bus, streams.REQUESTS, "lifecycle", received.put)
        for data in (b"done", b"put off", b"last"):
            await bus.publish(subjects.create("p"), data)
        done, put_off, last = [await received.get() for _ in range(3)]
        await done.ack_sync()
        await last.ack_sync()
        await retention.trim(stream, streams.REQUESTS, 1, 2, patience=60)
        assert (await stream.stream_info(streams.REQUESTS)).state.first_seq == 2
        await consumer.postpone(put_off)
        assert (await received.get()).data == b"put off"

        await retention.trim(stream, streams.REQUESTS, 2, 2, patience=0)
        assert (await stream.stream_info(streams.REQUESTS)).state.first_seq == 3

    on_the_bus(scenario)


def test_the_server_forgets_the_subjects_of_a_burst(on_the_bus):
    async def scenario(bus, stream):
        for number in range(count := 12_000):
            await bus.publish(subjects.create("p", f"t.{number}"), bytes(1000))
        while (await stream.stream_info(streams.REQUESTS)).state.last_seq < count:
            await asyncio.sleep(0.05)
        await retention.trim(stream, streams.REQUESTS, 1, count - 1, 60, retention.STEP)
        kept = json.loads((await bus.request(f"$JS.API.STREAM.INFO.{streams.REQUESTS}", timeout=5)).data)["state"]
        assert kept["messages"] == 1 and kept["num_subjects"] <= 4 * retention.STEP

    on_the_bus(scenario)


@pytest.mark.parametrize(("age", "rivals"), [(6, None), (0, True)])
def test_a_node_ignores_the_orders_of_a_replaced_owner(on_the_bus, age, rivals):
    async def scenario(bus, _):
        async def order(name, epoch):
            fields = {"epoch": epoch, "rivals": rivals, "at": time.time() - age}
            await append(bus, events.Stopping(**ABOUT, node="n", ids=[name], **fields))

        async def obey(message):
            obeyed.extend(events.parse(message.data).ids)

        obeyed = []
        old = await append(bus, events.Claimed.of(0))
        await order("before the claim", old)
        new = await append(bus, events.Claimed.of(0))
        await order("after the claim", old)
        await order("the new owner's", new)
        await orders.follow(bus, "n", obey)
        await until(lambda: "the new owner's" in obeyed)
        assert obeyed == ["before the claim", "the new owner's"]

    on_the_bus(scenario)


def test_a_retired_node_costs_no_search_and_its_consumer_goes(on_the_bus, monkeypatch):
    async def scenario(bus, stream):
        async with await nats.connect(bus.connected_url.geturl()) as node:
            await orders.follow(node, "retired", None)
            for _ in range(3):
                await append(bus, events.Used(**ABOUT, ids=["00ab-0"]))
            await retention.trim(stream, streams.EVENTS, 1, 2, 60)
            assert (await stream.stream_info(streams.EVENTS)).state.first_seq == 3
        while await stream.consumers_info(streams.EVENTS):
            await asyncio.sleep(0.05)

    monkeypatch.setattr(orders, "RETIRED_AFTER", 0.2)
    monkeypatch.delattr(retention, "next_message")
    on_the_bus(scenario)


@pytest.mark.parametrize(("servers", "questions"), [(1, 2), (3, 3)])
def test_answers_about_images_are_kept_until_a_change_and_only_on_one_server(
    on_the_bus, monkeypatch, servers, questions
):
    async def scenario(bus, _):
        async def stand_in(message):
            asked.append(message)
            await message.respond(wire.encode(Resolved(lasting=True)))

        asked, roots = [], Roots(bus, servers)
        await roots.open()
        await bus.subscribe(subjects.images("p", "resolve"), cb=stand_in)
        for _ in range(2):
            await roots.resolve("p", Resolve(image="i"))
        announcements = await bus.subscribe(subjects.CATALOG_CHANGED)
        await bus.publish(subjects.CATALOG_CHANGED)
        await announcements.next_msg(10)
        await bus.flush()
        await roots.resolve("p", Resolve(image="i"))
        assert len(asked) == questions

    monkeypatch.setattr("dsec_lifecycle.roots.FRESH", 60)
    on_the_bus(scenario)


def test_an_owner_whose_successors_claim_has_been_trimmed_gives_up(on_the_bus):
    async def scenario(bus, stream):
        journal = await deaf_owner(bus)
        await append(bus, events.Claimed.of(0))
        await stream.purge_stream(streams.EVENTS, seq=await append(bus, events.Claimed.of(1)))
        with pytest.raises(Away):
            await queries(journal).layers(subjects.SYSTEM, b"")
        assert not journal.claimed

    on_the_bus(scenario)


def queries(journal):
    return Queries(journal, scheduler=None, admission=None)


def test_a_rejection_that_does_not_count_reaches_no_caller(on_the_bus):
    async def scenario(bus, _):
        journal = await deaf_owner(bus)
        await append(bus, events.Claimed.of(0))
        journal.write(events.Rejected(**ABOUT, request="r", problem=wire.Problem(kind="QuotaExceeded", message="no")))
        waiting = asyncio.create_task(queries(journal).wait("p", wire.encode(Wait(request="r")), 0))
        await journal.owned[0].follow()
        with pytest.raises(Away):
            await waiting

    on_the_bus(scenario)


def test_a_page_that_a_trim_overtakes_is_read_again(on_the_bus, monkeypatch):
    async def scenario(bus, stream):
        async def trim_first(*args):
            await stream.purge_stream(streams.EVENTS, seq=3)
            return await fetch(*args)

        for _ in range(3):
            await append(bus, events.Used(**ABOUT, ids=["00ab-0"]))
        fetch = History._fetch
        monkeypatch.setattr(History, "_fetch", trim_first)
        with pytest.raises(Away):
            await History(Journal(bus)).read("p", events.ReadEvents(after=1))

    on_the_bus(scenario)


def test_a_key_that_is_joined_without_end_keeps_a_record_that_fits_a_message():
    state, joins = State(), [f"{number:064}" for number in range(20_000)]
    state.apply(events.Admitted(**ABOUT, request="first", count=1, spec=Spec(image="i", key="k"), deadline=0))
    for request in joins:
        state.apply(events.Joined(**ABOUT, request=request))
    assert [request for _, request in state.requests] == ["first", *joins[-MOST_JOINED:]]
    (part,) = parts(state.batches.values())
    assert len(wire.encode(part)) < wire.CHUNK
