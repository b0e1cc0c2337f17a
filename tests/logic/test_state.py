"""Properties of the fold, over seeded random logs."""

import random

import pytest

from dsec_schemas import events, wire
from dsec_schemas.images import Root
from dsec_schemas.nodes import Ticket
from dsec_schemas.sandboxes import Spec
from dsec_schemas.state import State, fold

SPEC, ROOT, BATCH = Spec(image="python"), Root(layers=[]), "00ab"
ABOUT = {"project": "p", "batch": BATCH}


def admitted(count=3):
    return events.Admitted(**ABOUT, request="r", count=count, spec=SPEC, deadline=1)


def assigned(**fields):
    return events.Assigned(spec=SPEC, root=ROOT, ticket=Ticket(placer="x", serial=1), **fields)


def random_log(chance):
    log = [admitted()]
    for _ in range(30):
        about = ABOUT | {"node": chance.choice("ab"), "ids": [f"{BATCH}-{chance.randrange(4)}"]}
        attempt = chance.randint(1, 3)
        choices = [
            assigned(**about, attempt=attempt),
            events.Refused(**about, attempt=attempt, reason="full"),
            events.Started(**about, keeper=1),
            events.Used(**about),
            events.Stopping(**about),
            events.Ended(**about, ending="idle"),
            events.Closed(**about, ending="lost"),
        ]
        log += chance.choices(choices, [6, 3, 6, 1, 2, 1, 0.5])
    return log


@pytest.mark.parametrize("seed", range(10))
def test_invariants(seed):
    chance = random.Random(seed)
    for _ in range(20):
        log, state, endings, homes = random_log(chance), State(), {}, {}
        for event in log:
            state.apply(event)
            assert set(state.live) == {key for key, box in state.sandboxes.items() if box.phase != "ended"}
            assert state.batches[BATCH].live == len(state.live)
            for box in state.sandboxes.values():
                if box.ending or box.id in endings:
                    assert endings.setdefault(box.id, (box.ending, box.ended_at)) == (box.ending, box.ended_at)
                if box.started_at:
                    assert homes.setdefault(box.id, box.node) == box.node
                    assert box.phase in ("running", "stopping", "ended")
        assert fold(event for event in log for _ in range(2)).sandboxes == state.sandboxes
        assert fold(events.parse(wire.encode(event)) for event in log).sandboxes == state.sandboxes


@pytest.mark.parametrize("kind", ["refused", "started", "ended"])
def test_a_stop_and_a_report_may_cross(kind):
    about = ABOUT | {"node": "a", "ids": [f"{BATCH}-0"]}
    report = {
        "refused": events.Refused(**about, attempt=1, reason="full"),
        "started": events.Started(**about, keeper=1),
        "ended": events.Ended(**about, ending="stopped"),
    }[kind]
    start, stop = [admitted(1), assigned(**about, attempt=1)], events.Stopping(**about)
    (one,), (other,) = (fold(start + rest).sandboxes.values() for rest in ([stop, report], [report, stop]))
    assert (one.phase, one.ending, one.started_at) == (other.phase, other.ending, other.started_at)


def test_an_older_epoch_and_another_project_are_ignored():
    claim, about = events.Claimed.of(0), ABOUT | {"ids": [f"{BATCH}-0"], "ending": "stopped"}
    log = [
        claim,
        admitted(1),
        claim,
        events.Closed(**about, epoch=1),
        events.Closed(**about | {"project": "q"}, epoch=3),
    ]
    assert fold(log).live
    assert not fold([*log, events.Closed(**about, epoch=3)]).live


def test_forgetting_leaves_nothing():
    state = fold([admitted(1), events.Closed(**ABOUT, ids=[f"{BATCH}-0"], ending="stopped")])
    state.forget(state.batches[BATCH])
    assert state == State()
