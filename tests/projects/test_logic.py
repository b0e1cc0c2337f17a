"""Properties of delegation, quotas and reservations, over seeded random histories."""

import copy
import math
import random

import pytest

from dsec_schemas import projects
from dsec_schemas.nodes import Ask
from dsec_schemas.projects import FIRST_TOKEN, ROOT, Quota, Table
from dsec_schemas.quotas import Budget, Tally
from dsec_schemas.sandboxes import Limits, Origin, Spec
from dsec_schemas.state import State
from tests.logic.test_fleet import beat, counts, fleet_of
from tests.logic.test_state import SPEC, random_log

MIB = 2**20


def random_event(chance, table, number):
    def some(most):
        return chance.choice([None, chance.randint(0, most)])

    quota = Quota(sandboxes=some(30), cpu=(tenths := some(100)) and tenths / 10, memory=(m := some(900)) and m * MIB)
    project, token = chance.choice(list(table.projects)), chance.choice(list(table.tokens))
    head = {"id": f"e{number}", "by": chance.choice([FIRST_TOKEN, f"e{chance.randrange(99)}", *table.tokens]), "at": 1}
    role, ends = chance.choice(["admin", "admin", "build", "run"]), chance.choice([None, None, 0.5, 5, 9])
    choices = [
        projects.ProjectMade(**head, project=f"p{chance.randrange(30)}", parent=project, quota=quota),
        projects.TokenIssued(**head, project=project, role=role, name="", expires_at=ends),
        projects.QuotaSet(**head, project=project, quota=quota, resources=chance.sample(projects.RESOURCES, 2)),
        projects.NodeReserved(**head, project=project, node=chance.choice("ab")),
        projects.ProjectRemoved(**head, project=project),
        projects.TokenRevoked(**head, token=token),
    ]
    return chance.choices(choices, [4, 4, 3, 2, 1, 0.5])[0]


def differing(old, new):
    return [key for key in old.keys() | new.keys() if old.get(key) != new.get(key)]


@pytest.mark.parametrize("seed", range(10))
def test_an_admin_changes_nothing_outside_its_family_and_gains_nothing(seed):
    chance, table, accepted = random.Random(seed), Table(), 0
    for number in range(150):
        event, old = random_event(chance, table, number), Table()
        vars(old).update({name: copy.copy(value) for name, value in vars(table).items()})
        for _ in range(2):
            table.apply(number, event)
        if table.outcomes[event.id]:
            assert (table.projects, table.tokens, table.reserved) == (old.projects, old.tokens, old.reserved)
            continue
        accepted += 1
        caller = old.tokens[event.by]
        assert caller.role == "admin"
        assert caller.valid(1)
        family = {*old.family(caller.project), *table.family(caller.project)}
        assert set(differing(old.projects, table.projects)) <= family - ({caller.project} - {ROOT})
        for node in differing(old.reserved, table.reserved):
            assert {old.reserved.get(node, ROOT), table.reserved.get(node, ROOT)} <= family
        for key in differing(old.tokens, table.tokens):
            token = table.tokens.get(key) or old.tokens[key]
            assert token.project in family or not token.valid(1)
            assert key in old.tokens or (token.expires_at or math.inf) <= (caller.expires_at or math.inf)
        assert {token.project for token in table.tokens.values()} <= set(table.family(ROOT)) == set(table.projects)
    assert accepted > 10


@pytest.mark.parametrize("seed", range(10))
def test_the_room_is_exactly_what_every_quota_above_allows(seed):
    chance, table = random.Random(seed), Table()
    for number in range(80):
        table.apply(number, random_event(chance, table, number))
    held, live = {}, []

    def within(scope, extra):
        for name, quota in table.bounds(scope):
            specs = [spec for owner, spec in live if name in table.lineage(owner)] + extra
            sums = len(specs), round(sum(spec.cpu for spec in specs), 6), sum(spec.memory for spec in specs)
            limits = quota.sandboxes, quota.cpu, quota.memory
            if any(limit is not None and total > limit for total, limit in zip(sums, limits, strict=True)):
                return False
        return True

    for _ in range(100):
        scope = chance.choice(list(table.projects)) + chance.choice(["", "--run"])
        spec = Spec(image="python", cpu=chance.randint(1, 9) / 10, memory=chance.randint(8, 99) * MIB)
        budget = Budget(table, held)
        fits = budget.room(scope, spec).fits
        assert within(scope, [spec] * min(fits, 200))
        assert fits == math.inf or not within(scope, [spec] * (fits + 1))
        grader = spec.model_copy(update={"origin": Origin(sandbox="s", checkpoint="c", grader=True)})
        assert budget.room(scope, grader).fits == fits + 1
        if fits:
            budget.take(scope, spec, 1)
            assert budget.room(scope, spec).fits == fits - 1
            held.setdefault(scope, Tally()).add(spec, 1)
            live.append((scope, spec))
        elif live:
            scope, spec = live.pop(chance.randrange(len(live)))
            held[scope].add(spec, -1)


@pytest.mark.parametrize("seed", range(10))
def test_the_fold_charges_the_sandboxes_that_have_a_node(seed):
    state = State()
    for event in random_log(random.Random(seed)):
        state.apply(event)
        count = sum(sandbox.phase != "queued" for sandbox in state.live.values())
        assert state.held["p"] == Tally(count, 1000 * count, SPEC.memory * count)


def test_reserved_nodes_are_filled_first_and_by_their_family_alone():
    def place(count, **fields):
        fleet = fleet_of(beat("ours", room=2, sandboxes=500), beat("theirs"), beat("shared"))
        ask = Ask(count=count, backend="container", limits=Limits(), **fields)
        return counts(fleet.place(ask, 0, {"ours": "lab", "theirs": "other"}))

    assert place(5, projects=["group", "lab", ROOT]) == {"ours": 2, "shared": 3}
    assert place(5, projects=[ROOT]) == {"shared": 5}
    assert place(1, projects=[ROOT], node="theirs") == {"theirs": 1}


def test_depth_and_one_branchs_share_of_projects_and_tokens_are_limited(monkeypatch):
    monkeypatch.setattr(projects, "MAX_PROJECTS", 40)
    monkeypatch.setattr(projects, "MAX_TOKENS", 12)
    table = Table()

    def accepted(kind, **fields):
        event = kind(id=f"e{table.sequence}", by=FIRST_TOKEN, **fields)
        table.apply(table.sequence + 1, event)
        return not table.outcomes[event.id]

    def made(name, parent):
        return accepted(projects.ProjectMade, project=name, parent=parent, quota=Quota())

    def issued(project):
        return accepted(projects.TokenIssued, project=project, role="run", name="")

    assert [made(f"p{n}", f"p{n - 1}" if n else ROOT) for n in range(9)] == [True] * 8 + [False]
    assert [made(f"q{n}", "p3") for n in range(3)] == [True, True, False]
    assert [issued(f"p{n}") for n in range(4)] == [True] * 3 + [False]
    assert made("other", ROOT) and issued("other")
