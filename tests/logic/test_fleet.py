import random
from collections import Counter

import pytest

from dsec_placement.fleet import Fleet
from dsec_schemas.nodes import Ask, Heartbeat
from dsec_schemas.sandboxes import Limits


def beat(node, room=1000, sandboxes=0, **fields):
    fixed = {"at": 1, "keepers": [], "backends": ["container"], "largest": Limits(), "nearest_limit": "a reason"}
    fixed["capacity"] = 1000
    return Heartbeat(node=node, sandboxes=sandboxes, room=room, **fixed | fields)


def fleet_of(*beats, seed=0):
    fleet = Fleet("me", random.Random(seed), forget_after=30)
    for heartbeat in beats:
        fleet.hear(heartbeat, 0)
    return fleet


def place(fleet, count=1, now=0, **fields):
    return fleet.place(Ask(count=count, backend="container", limits=Limits(), **fields), now)


def counts(*answers):
    return sum((Counter({share.node: share.count}) for answer in answers for share in answer.shares), Counter())


@pytest.mark.parametrize("seed", range(5))
def test_a_burst_between_heartbeats_spreads_evenly(seed):
    fleet = fleet_of(*(beat(f"n{n}") for n in range(40)), seed=seed)
    spread = counts(*(place(fleet, 32) for _ in range(250)))
    assert spread.total() == 8000
    assert max(spread.values()) <= 200 * 1.05


@pytest.mark.parametrize("seed", range(5))
def test_a_large_fleet_takes_runs_and_still_fills_evenly(seed):
    fleet = fleet_of(*(beat(f"n{n}", room=6400 if n else 3, capacity=6400) for n in range(160)), seed=seed)
    answers = [place(fleet, 64) for _ in range(500)]
    assert max(len(answer.shares) for answer in answers) <= 9
    spread = counts(*answers)
    assert (spread.total(), spread["n0"]) == (32_000, 3)
    assert max(spread.values()) <= 200 * 1.1


@pytest.mark.parametrize("seed", range(20))
def test_no_node_gets_more_than_its_room(seed):
    chance = random.Random(seed)
    rooms = {f"n{n}": chance.randrange(10) for n in range(8)}
    fleet = fleet_of(*(beat(name, room) for name, room in rooms.items()), seed=seed)
    answers = [place(fleet, chance.randint(5, 9)) for _ in range(20)]
    assert counts(*answers) == Counter(rooms)
    assert "a reason" in answers[-1].waiting_for


def test_a_placement_counts_until_a_heartbeat_includes_it():
    fleet = fleet_of(beat("a", room=1))
    ticket = place(fleet).shares[0].ticket
    fleet.hear(beat("a", room=1), 1)
    assert not place(fleet, now=1).shares
    fleet.hear(beat("a", room=1, seen={"me": ticket.serial}), 2)
    assert place(fleet, now=2).shares


def test_preferences():
    fleet = fleet_of(beat("a"), beat("b", sandboxes=2, labels={"gpu": "yes"}))
    assert counts(place(fleet, layers=["x"], avoid=["a"])) == {"b": 1}
    assert counts(place(fleet, layers=["x"])) == {"b": 1}
    assert counts(place(fleet, layers=["y"])) == {"a": 1}
    assert counts(place(fleet, 5, node_labels={"gpu": "yes"})) == {"b": 5}
    assert "gpu=no" in place(fleet, node_labels={"gpu": "no"}).never


def test_a_node_that_changes_is_judged_again():
    fleet = fleet_of(beat("a"))
    assert not place(fleet, node_labels={"gpu": "yes"}).shares
    fleet.hear(beat("a", labels={"gpu": "yes"}), 0)
    assert counts(place(fleet, node_labels={"gpu": "yes"})) == {"a": 1}


def test_silence_and_absence_mean_waiting():
    fleet = fleet_of(beat("a"))
    assert "silent" in place(fleet, now=10).waiting_for
    assert "join" in place(fleet, now=100).waiting_for
