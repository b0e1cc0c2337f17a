"""The catalog's checkpoints and trimming. `Log`s on a plain nats-server stand in for nodes, except in the last test."""

import asyncio
import base64
import contextlib
import copy
import dataclasses
import itertools
import json
import random
import shutil
import signal
import subprocess
import time
import zlib
from pathlib import Path

import nats
import pytest

import dsec
from dsec_imagefs import catalog as folding, checkpoints, events, log as logs, tables
from dsec_imagefs.catalog import Catalog, Project
from dsec_imagefs.checkpoints import PART, SEAL, STREAM, Checkpoints
from dsec_imagefs.settings import ImageSettings
from dsec_imagefs.tables import Slice, Tables
from dsec_schemas import subjects, wire
from dsec_schemas.errors import InfrastructureError, NotFound
from dsec_schemas.images import ImageConfig
from tests.stored import test_samples as samples

STORED = Path(__file__).parent / "stored/v1"


def history(seed, length):
    """Events of every kind, some rejected and some sent twice, each with its project."""
    choose, now, past, writers = random.Random(seed), 0.0, [], [("p", "unknown")]
    for step in range(length):
        now += choose.choice([0, 0.1, 1 / 3, 100, 9000])
        project, name, node = choose.choice("pq"), f"t{choose.randrange(2)}:{step % 3}", choose.choice("ab")
        layers = [choose.choice("abcd") * 64 for _ in range(choose.randint(1, 2))]
        owner, writer = writers[-1]
        layer = events.Layer(
            digest=layers[0],
            size=step,
            index=f"{writer}.index",
            index_size=1,
            index_sha256="",
            blobs=[f"{writer}.0"],
            hooks=[2**64 - 1 - step % 7],
            notes=["é\n\r\u2028"],
        )
        bitmap = base64.b64encode(zlib.compress(bytes(step * 40) + b"\1")).decode()
        event = choose.choice(
            [
                *[events.Writing(id=f"w{step}", writer=f"w{step}", node=node)] * 3,
                *[events.Written(writer=writer, holder=node, layer=layer, source=name)] * 3,
                events.Held(holder=name, layers=layers, seconds=500, source=node),
                events.Tagged(holder=node, name=name, layers=layers, config=ImageConfig(env={"K": node})),
                events.Untagged(name=name),
                events.Swept(layers=layers, seen=step),
                events.Damaged(key=f"{choose.choice(writers)[1]}.0"),
                events.Touched(layer=layers[0], run=name, bitmap=bitmap),
                events.Claimed(name=name, node=node),
                events.Released(name=name, problem=wire.Problem(kind="NotFound", message=name)),
                events.Joined(node=node),
            ]
        )
        event.at = now
        if event.kind == "writing":
            writers.append((project, event.id))
        again = past and choose.random() < 0.05
        past.append(choose.choice(past) if again else (owner if event.kind == "written" else project, event))
    return past


def fold(catalog, some):
    for project, event in some:
        catalog.apply(catalog.sequence + 1, project, event)
    return catalog


def state(catalog):
    """Every field. A look-up leaves an empty project behind, which means nothing."""
    assert all(image is own.images[image.digest] for own in catalog.projects.values() for image in own.tags.values())
    return vars(catalog) | {"projects": {name: own for name, own in catalog.projects.items() if own != Project()}}


def test_a_checkpoint_at_any_point_and_the_rest_give_the_fold(monkeypatch):
    monkeypatch.setattr(tables, "ROWS", 3)
    monkeypatch.setattr(folding, "_REMEMBERED", 30)
    filled = set()
    for seed in range(40):
        past, point = history(seed, 150), random.Random(seed).randrange(150)
        whole = fold(Catalog(unread=1), past[:point])
        then, copied = copy.deepcopy(state(whole)), Tables(whole)
        fold(whole, past[point:])
        restored = Catalog(copied.sequence, copied.unread)
        for one in copied.slices():
            Slice.model_validate_json(one.model_dump_json()).restore(restored)
        behind = fold(Catalog(), past[: point // 2])
        held = behind.projects["p"]
        behind.become(restored)
        assert state(behind) == then, seed
        assert state(fold(behind, past[point:])) == state(whole), seed
        assert held == whole.projects["p"], seed
        for owner in (then, *map(dataclasses.asdict, then["projects"].values())):
            filled |= {(owner is then, name) for name, value in owner.items() if value}
    every = {(True, name) for name in vars(Catalog())} | {(False, one.name) for one in dataclasses.fields(Project)}
    assert filled == every, "`history` must fill every field, or this test cannot tell that a checkpoint lacks it"


class Bus:
    def __init__(self, url):
        self._url, self._connections = url, []

    async def connect(self):
        self._connections.append(await nats.connect(self._url))
        return self._connections[-1]

    async def node(self, **settings):
        log = logs.Log(await self.connect())
        await log.open(ImageSettings.model_construct(**settings))
        return log

    async def write(self, some):
        """Without an announcement, so that the nodes fall behind."""
        for project, event in some:
            await self.stream.publish(f"dsec.{project}.catalog.{event.kind}", wire.encode(event))

    async def first(self):
        return (await self.stream.stream_info(STREAM)).state.first_seq

    async def run(self, scenario):
        self.stream = (await self.connect()).jetstream()
        try:
            await scenario(self)
        finally:
            for connection in self._connections:
                await connection.close()


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "FEWEST_EVENTS", 20)
    monkeypatch.setattr(checkpoints, "PART_SIZE", 1000)
    program = shutil.which("nats-server") or "/usr/sbin/nats-server"
    command = [program, "-js", "-a", "127.0.0.1", "-p", "-1", "-sd", tmp_path]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(line for line in server.stderr if "client connections on" in line).split()[-1]
            yield lambda scenario: asyncio.run(Bus(f"nats://{address}").run(scenario))
        finally:
            server.kill()


async def grow(bus, log, seed):
    await bus.write(history(seed, 40))
    await log.append("p", events.Joined(node="a"))


async def agree(bus, *nodes):
    """With each other, and with a node that starts now."""
    fresh = await bus.node()
    for log in nodes:
        await log._read()
        assert state(log.catalog) == state(fresh.catalog)


@pytest.mark.parametrize(("remembered", "error"), [(20_000, NotFound), (5, InfrastructureError)])
def test_a_writer_behind_a_cut_learns_its_outcome_or_that_it_cannot(run, monkeypatch, remembered, error):
    monkeypatch.setattr(folding, "_REMEMBERED", remembered)

    async def scenario(bus):
        ahead, behind = await bus.node(), await bus.node()
        await grow(bus, ahead, 0)
        held = await behind.current()
        async with behind._reading:
            writing = asyncio.create_task(behind.append("p", events.Untagged(name="absent:1")))
            for seed in range(6):
                await grow(bus, ahead, seed)
                await ahead.shorten(0)
            assert await bus.first() > held.sequence + 100
        with pytest.raises(error):
            await writing
        assert held is behind.catalog
        await agree(bus, ahead, behind)

    run(scenario)


def test_nodes_that_checkpoint_at_once_and_one_killed_after_each_request(run):
    async def scenario(bus):
        one, other = await bus.node(), await bus.node()
        for seed in range(3):
            await grow(bus, one, seed)
            await other.current()
            await asyncio.gather(one.shorten(0), other.shorten(0))
            await agree(bus, one, other)
        assert len(await Checkpoints(bus.stream).seals()) >= 3 and await bus.first() > 1
        for allowed in range(40):
            doomed, made = await bus.connect(), itertools.count()

            async def request(*args, real=doomed.request, made=made, allowed=allowed, **options):
                answer = await real(*args, **options)
                if next(made) == allowed:
                    raise InterruptedError
                return answer

            doomed.request = request
            await one.append("p", events.Joined(node=str(allowed)))
            with contextlib.suppress(InterruptedError):
                shelf = Checkpoints(doomed.jetstream())
                await shelf.trim(await shelf.save(Tables(one.catalog)), 0)
                break
            await agree(bus, one)
            shelf = Checkpoints(bus.stream)
            await shelf.trim(await shelf.save(Tables(one.catalog)), 0)
        assert 8 < allowed < 39

    run(scenario)


def test_a_stalled_node_a_margin_and_lost_parts(run):
    async def scenario(bus):
        log, shelf = await bus.node(), Checkpoints(bus.stream)
        await grow(bus, log, 0)
        stale = Tables(log.catalog)
        for seed in range(3):
            await grow(bus, log, seed)
            await log.shorten(3600)
        assert await bus.first() == 1
        await grow(bus, log, 4)
        await log.shorten(0)
        newest, older = await shelf.seals()
        await shelf.trim(await shelf.save(stale), 0)
        await bus.stream.purge_stream(STREAM, seq=stale.sequence)
        assert await bus.first() == older.position + 1
        await agree(bus, log)
        await bus.stream.delete_msg(STREAM, newest.parts[0])
        await agree(bus, log)
        await bus.stream.delete_msg(STREAM, older.parts[0])
        with pytest.raises(InfrastructureError, match="no whole checkpoint"):
            await bus.node()

    run(scenario)


def test_a_damaged_event_stops_deletion_until_it_is_given_up(run):
    async def scenario(bus):
        careful, told = await bus.node(), await bus.node(lost_catalog_event=1)
        await bus.stream.publish("dsec.p.catalog.tagged", b"{")
        await grow(bus, careful, 0)
        with pytest.raises(InfrastructureError, match="DSEC_LOST_CATALOG_EVENT=1"):
            await careful.shorten(0)
        await told.current()
        await told.shorten(0)
        assert (await Checkpoints(bus.stream).load(2)).unread == 1

    run(scenario)


def test_a_checkpoint_of_format_1_opens_and_a_newer_is_refused(run):
    async def scenario(bus):
        await bus.node()
        sample = [("project", events.parse(line)) for line in (STORED / "catalog.jsonl").read_bytes().splitlines()]
        await bus.write(sample)
        await bus.stream.publish(PART, (STORED / "catalog.part").read_bytes())
        await bus.stream.publish(SEAL, seal := (STORED / "catalog.seal").read_bytes())
        await bus.stream.purge_stream(STREAM, seq=len(sample) + 1)
        assert state((await bus.node()).catalog) == state(fold(Catalog(), sample)) | {"sequence": len(sample) + 2}
        await bus.stream.publish(SEAL, samples.newer(seal))
        with pytest.raises(InfrastructureError, match="checkpoint of the image catalog has format 9"):
            await bus.node()

    run(scenario)


def test_a_cluster_keeps_its_images_through_a_cut_and_a_restart(start_cluster):
    cluster = start_cluster("--nodes", 2, seeded=False, env={"DSEC_HISTORY": 0.5})

    async def cut():
        bus = await cluster.bus()
        stream, deadline = bus.jetstream(), time.monotonic() + 60
        folder = (await stream.stream_info(STREAM)).config.description
        shutil.copytree(samples.STORED / "store", cluster.home / "store" / folder)
        for subject, data in samples.messages(STREAM):
            await stream.publish(subject.replace(".sample.", ".default."), data)
        while (await stream.stream_info(STREAM)).state.first_seq < 100:
            assert time.monotonic() < deadline, "the catalog was not trimmed"
            for _ in range(logs.FEWEST_EVENTS // 4):
                await bus.publish("dsec.default.catalog.released", wire.encode(events.Released(name="x")))
            await bus.publish(subjects.CATALOG_CHANGED)
            await asyncio.sleep(0.3)
        await bus.close()

    async def damage():
        bus = await cluster.bus()
        await bus.jetstream().publish("dsec.default.catalog.tagged", b"{")
        await bus.publish(subjects.CATALOG_CHANGED)
        await bus.close()

    async def refusals():
        errors = asyncio.Queue()
        bus = await cluster.bus(cluster.token, error_cb=errors.put)
        for subject in PART, SEAL, f"$JS.API.STREAM.MSG.GET.{STREAM}", f"$JS.API.STREAM.PURGE.{STREAM}":
            await bus.publish(subject, json.dumps({"seq": 1}).encode())
            await bus.subscribe(subject)
            for _ in range(2):
                assert "permissions violation" in str(await asyncio.wait_for(errors.get(), 10)).lower()
        await bus.close()

    cluster.kill("imagefs", "n1", sig=signal.SIGSTOP)
    try:
        asyncio.run(cut())
    finally:
        cluster.kill("imagefs", "n1", sig=signal.SIGCONT)
    cluster.client().images.prefetch("snapshot:v1")  # each node must know its layers
    cluster.down()
    cluster.up()
    client = cluster.client()
    client.images.gc()
    assert list(samples.files(client, "snapshot:v1"))[-1]["new"] == b"new\n"
    asyncio.run(refusals())
    asyncio.run(damage())
    with pytest.raises(dsec.InfrastructureError, match="image catalog is damaged"):
        client.images.gc()
