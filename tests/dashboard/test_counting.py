"""Counts and pages against a plain reading of seeded records."""

import asyncio
import random
import time
from collections import Counter
from typing import get_args

import pytest

from dsec_gateway.dashboard import charts
from dsec_lifecycle import overview as counting
from dsec_schemas import events, overview, wire
from dsec_schemas.sandboxes import Spec
from dsec_schemas.state import State


def records(seed):
    chance, state, now = random.Random(seed), State(), time.time()
    for number, at in enumerate(sorted(now - chance.uniform(20, 400) for _ in range(40))):
        about = {"project": chance.choice("pq"), "batch": f"00{number:x}", "at": at}
        spec = Spec(image="python", job=chance.choice(["a", "b", None]))
        state.apply(events.Admitted(**about, request=f"r{number}", count=chance.randint(1, 15), spec=spec, deadline=0))
        for sandbox in state.batches[about["batch"]].sandboxes:
            if chance.random() < 0.8:
                sandbox.phase, sandbox.started_at = "running", at + chance.uniform(0, 5)
            for _ in range(chance.randint(0, 2)):
                state.apply(events.Violated(**about, ids=[sandbox.id], kind="network", detail=""))
                state.apply(events.Graded(**about, ids=[sandbox.id], passed=chance.random() < 0.5))
            if chance.random() < 0.5:
                state.apply(events.Closed(**about | {"at": at + 10}, ids=[sandbox.id], ending="stopped"))
    return state


@pytest.fixture(params=range(5))
def counted(request, monkeypatch):
    monkeypatch.setattr(counting, "SLICE", 7 + 20 * request.param)
    state = records(request.param)
    return list(state.sandboxes.values()), counting.Overviews(state, lambda _: "room", {})


def test_counts_and_levels(counted):
    sandboxes, overviews = counted
    whole = overview.Overview.merge([asyncio.run(overviews.count(project, b"{}")) for project in "pq"])
    for state, count in Counter(sandbox.ending or sandbox.phase for sandbox in sandboxes).items():
        assert whole.tags[state] == count == sum(job.tags.get(state, 0) for job in whole.jobs.values())
    assert whole.tags["suspect"] == sum(bool(sandbox.passed and sandbox.violations) for sandbox in sandboxes)
    assert whole.tags["network"] == sum(bool(sandbox.violations) for sandbox in sandboxes)
    assert whole.waiting == {"room": whole.tags["queued"]}
    series, never = charts.series(whole), float("inf")
    ends = [begin + whole.step for begin in series["times"]]
    assert series["live"] == [
        sum((one.started_at or never) < end <= (one.ended_at or never) for one in sandboxes) for end in ends
    ]
    assert series["queued"] == [
        sum(one.batch.created_at < end <= (one.started_at or one.ended_at or never) for one in sandboxes)
        for end in ends
    ]


@pytest.mark.parametrize("order", get_args(overview.Order))
def test_pages_hold_each_sandbox_once_and_in_order(counted, order):
    sandboxes, overviews = counted
    ask, seen = overview.AskMembers(order=order, tags=["violations"]), []
    while ask.after or not seen:
        page = overview.Members.merge([asyncio.run(overviews.members(project, wire.encode(ask))) for project in "pq"])
        seen += page.items
        ask.after = page.next
    assert sorted(item.id for item in seen) == sorted(sandbox.id for sandbox in sandboxes if sandbox.violations)
    assert page.total == len(seen) > overview.MEMBERS
    assert [item.rank for item in seen] == sorted(item.rank for item in seen)


@pytest.mark.parametrize("percent", [50, 99])
def test_a_percentile_is_right_to_within_5_percent(percent):
    chance = random.Random(percent)
    times = sorted(10 ** chance.uniform(-3, 3) for _ in range(1000))
    found = overview.percentile(Counter(map(overview.bucket_of, times)), percent)
    assert found == pytest.approx(times[percent * 10 - 1], rel=0.05)
