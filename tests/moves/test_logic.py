"""Placement of forks and overflow, and what a move does to the record."""

import itertools
import math
import random

import pytest

from dsec_schemas import events
from dsec_schemas.images import Root
from dsec_schemas.nodes import Ticket, stack_of
from dsec_schemas.sandboxes import Spec
from dsec_schemas.state import fold
from tests.logic.test_fleet import beat, counts, fleet_of, place

CLOUD = {"labels": {"overflow": "true"}}


def test_a_small_fork_stays_and_a_large_one_spreads():
    def fleet():
        return fleet_of(*(beat(name, sandboxes=100) for name in "abcd"))

    assert counts(place(fleet(), 16, node="a")) == {"a": 16}
    spread = counts(place(fleet(), 800, node="a"))
    assert min(spread.values()) > 150
    assert counts(place(fleet_of(beat("a", room=2), beat("b")), 5, node="a")) == {"a": 2, "b": 3}


def test_a_fork_that_another_node_has_refused_goes_to_its_parents():
    def placed(**options):
        return counts(place(fleet_of(beat("a", sandboxes=500), beat("b"), beat("c", sandboxes=9)), node="a", **options))

    assert (placed(), placed(avoid=["b"]), placed(avoid=["a"])) == ({"b": 1}, {"a": 1}, {"b": 1})


def test_a_grader_goes_only_beside_its_sandbox_even_on_a_drained_overflow_node():
    fleet = fleet_of(beat("a"), beat("b", room=0, grader_room=1, drained=True, **CLOUD))
    assert counts(place(fleet, 2, node="b", grader=True)) == {"b": 1}


@pytest.mark.parametrize("seed", range(30))
def test_overflow_nodes_get_exactly_what_is_above_the_mark(seed):
    chance = random.Random(seed)
    held = {f"n{n}": chance.randrange(100) for n in range(chance.randint(1, 6))}
    beats = [beat(name, 100 - count, count, most=100) for name, count in held.items()]
    fleet = fleet_of(*beats, beat("off", 0, 50, most=50, drained=True), beat("cloud", 10_000, **CLOUD), seed=seed)
    asks = [chance.randint(1, 60) for _ in range(chance.randint(1, 8))]
    placed = counts(*(place(fleet, count) for count in asks))
    below = max(0, math.ceil(len(held) * 100 * 0.8) - sum(held.values()))
    assert (placed.total(), placed["cloud"]) == (sum(asks), max(0, sum(asks) - below))


def test_overflow_is_not_for_a_busy_moment_or_for_layers_out_of_reach():
    assert "kept for overflow" in place(fleet_of(beat("a", 0, 128, most=1000), beat("cloud", **CLOUD))).waiting_for
    fleet = fleet_of(beat("a", 1, 99, most=100), beat("cloud", out_of_reach=[stack_of(["x"])], **CLOUD))
    assert counts(place(fleet, 3, layers=["x"])) == {"a": 1}
    assert counts(place(fleet, 3, layers=["y"])) == {"cloud": 3}
    assert counts(place(fleet_of(beat("a"), beat("cloud", **CLOUD)), node_labels=CLOUD["labels"])) == {"cloud": 1}


def test_placement_that_has_been_deaf_refuses_nothing_for_good():
    fleet = fleet_of(beat("a"))
    for now in (10, 13):
        fleet.hear(beat("a"), now)
        assert "gpu=yes" in place(fleet, now=now, node_labels={"gpu": "yes"}).waiting_for
    assert place(fleet, now=15, node_labels={"gpu": "yes"}).never


def test_a_move_counts_once_in_any_order_with_its_repeat_and_a_stop():
    about = {"project": "p", "batch": "00a", "ids": ["00a-0"]}
    spec, root, ticket = Spec(image="x"), Root.model_construct(layers=[]), Ticket(placer="p", serial=1)
    start = [
        events.Admitted(project="p", batch="00a", request="r", count=1, spec=spec, deadline=1),
        events.Assigned(**about, node="a", spec=spec, root=root, attempt=1, ticket=ticket),
        events.Started(**about, node="a", keeper=1),
    ]
    there = events.Moved(**about, source="a", node="b", keeper=2, attempt=2)
    back = events.Moved(**about, source="b", node="a", keeper=3, attempt=3)
    sandbox = fold([*start, there, back, there]).sandboxes["00a-0"]
    assert (sandbox.node, sandbox.keeper, sandbox.phase) == ("a", 3, "running")
    for crossing in itertools.permutations([there, events.Stopping(**about, node="a")]):
        ended = [events.Ended(**about, node="a", ending="stopped"), events.Stopping(**about, node="b")]
        sandbox = fold([*start, *crossing, *ended]).sandboxes["00a-0"]
        assert (sandbox.node, sandbox.phase) == ("b", "stopping")
