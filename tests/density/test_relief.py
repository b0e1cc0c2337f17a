"""Whom a short node reclaims from and pauses, and when. The sandboxes are stand-ins, since there may be no swap."""

import asyncio
import functools
import time
from types import SimpleNamespace
from unittest import mock

import pytest

from dsec_nodeagent.keeper import relief
from dsec_nodeagent.keeper.pausing import Pausing
from dsec_schemas import wire
from dsec_schemas.fields import MIB
from dsec_schemas.usage import Top, Usage


def in_a_loop(test):
    return functools.wraps(test)(lambda **arguments: asyncio.run(test(**arguments)))


class Box:
    """A sandbox, its runner and its cgroup."""

    def __init__(self, name, qos="batch", backend="container", idle=0, memory=50 * MIB):
        self.id, self.order = name, SimpleNamespace(spec=SimpleNamespace(qos=qos, backend=backend))
        self.idle_for, self.born, self.group = idle, time.monotonic(), self
        self.held, self.cpu, self.looks, self.reclaimed, self.frozen = memory, 0, 0, None, False
        self.pausing = Pausing(self, mock.AsyncMock())

    @property
    def unasked_for(self):
        return self.idle_for + time.monotonic() - self.born

    async def pause(self):
        assert not self.frozen
        self.frozen = True
        return 0

    async def resume(self):
        assert self.frozen
        self.frozen = False

    def cpu_seconds(self):
        self.looks += 1
        return self.cpu

    def memory(self):
        return self.held

    def reclaim(self):
        self.held, self.reclaimed = 0, time.monotonic()


@pytest.fixture
def later(monkeypatch):
    def skip(seconds):
        monkeypatch.setattr(time, "monotonic", lambda clock=time.monotonic: clock() + seconds)

    return skip


async def rounds(boxes, budget, count=2):
    top = SimpleNamespace(held_memory=lambda: sum(box.held for box in boxes))
    runtime = SimpleNamespace(tree=SimpleNamespace(top=top), containers={box.id: box for box in boxes})
    with mock.patch.object(relief, "Memory", lambda _: SimpleNamespace(usable=lambda _: budget)):
        node = relief.Relief(SimpleNamespace(reclaim_after=30), runtime, lambda: boxes)
    for _ in range(count):
        node.note_fullness()
        await node.reclaim()
    return node


@pytest.mark.parametrize(
    ("budget", "expected"),
    [(1000, ["coldest", "cold"]), (200, ["coldest", "cold", "warm"]), (100, ["coldest", "cold", "warm", "timed"])],
)
@in_a_loop
async def test_coldest_first_and_latency_only_while_the_node_is_short(budget, expected):
    kinds = [("timed", "latency", 900), ("warm", "normal", 5), ("cold", "batch", 60), ("coldest", "normal", 300)]
    boxes = [Box(name, qos, idle=idle) for name, qos, idle in [*kinds, ("in use", "normal", 0)]]
    await rounds(boxes, budget * MIB)
    taken = sorted((box for box in boxes if box.reclaimed), key=lambda box: box.reclaimed)
    assert [box.id for box in taken] == expected


@pytest.mark.parametrize("budget", [MIB, 1000 * MIB])
@in_a_loop
async def test_an_idle_sandbox_is_rarely_measured_but_not_forgotten(budget, later):
    box = Box("idle", idle=100, memory=MIB)
    node = await rounds([box], budget, count=100)
    assert box.looks == 1
    box.held, box.cpu = 50 * MIB, 0.5  # a background process woke
    later(200)
    await node.reclaim()
    assert box.reclaimed


async def running_after(bench, boxes, fullness):
    for _ in range(10):
        bench.adjust(fullness)
        await asyncio.sleep(0)
    return [box.id for box in boxes if not box.frozen]


@in_a_loop
async def test_only_batch_work_that_can_pause_is_paused_and_never_all_of_it():
    boxes = [*map(Box, "abcd"), Box("normal", "normal"), Box("pool", backend="fncall"), Box("idle", idle=5)]
    bench = relief.Bench(lambda: boxes)
    assert len(await running_after(bench, boxes, 0.89)) == 7
    assert await running_after(bench, boxes, 0.95) == ["a", "normal", "pool", "idle"]
    assert len(await running_after(bench, boxes, 0.85)) == 4
    assert len(await running_after(bench, boxes, 0.75)) == 7


@in_a_loop
async def test_paused_work_does_not_wait_for_ever_behind_a_server(later):
    boxes = [Box("server"), Box("first"), Box("second")]
    bench = relief.Bench(lambda: boxes)
    assert await running_after(bench, boxes, 0.95) == ["server"]
    later(relief.TURN + 1)
    assert await running_after(bench, boxes, 0.85) == ["server", "second"]
    boxes.pop()
    assert await running_after(bench, boxes, 0.85) == ["server", "first"]


@in_a_loop
async def test_the_nodes_pause_and_the_owners_do_not_end_each_other():
    box = Box("both")
    await box.pausing.bench()
    assert box.frozen and box.pausing.since is None  # or `pause_timeout` would end it as idle
    await box.pausing.pause()
    await box.pausing.unbench()
    assert box.frozen
    await box.pausing.bench()
    await box.pausing.lift()
    assert box.frozen
    await box.pausing.unbench()
    assert not box.frozen


def test_a_job_for_every_sandbox_still_fits_in_one_message():
    top = Top()
    for number in range(6400):
        top.add(f"{number:0128}", Usage(sandboxes=1, cpu_seconds=1 / 3, memory=number << 20, disk=10**10, pids=100))
    top.trim()
    assert len(wire.encode(top)) < 2**19 and int(next(iter(top.jobs))) == 6399
