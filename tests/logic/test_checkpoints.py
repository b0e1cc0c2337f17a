"""A checkpoint and the rest of the log give what the whole log gives, over seeded random logs."""

import dataclasses
import random

import pytest

from dsec import history
from dsec_lifecycle.shelf import pack, unpack
from dsec_schemas import checkpoints, events, wire
from dsec_schemas.images import Root
from dsec_schemas.nodes import Ticket
from dsec_schemas.sandboxes import MAX_BATCH, Spec
from dsec_schemas.state import Batch, Sandbox, State, fold

PROBLEM = wire.Problem(kind="SandboxLost", message="gone")


def random_log(chance, length=150):
    log, batches = [], []
    for number in range(length):
        if not batches or chance.random() < 0.1:
            about = {"project": chance.choice("pq"), "batch": f"{chance.randrange(2):02x}{number}", "at": number}
            spec = Spec(image="python", cpu=chance.choice([1, 2]), key=chance.choice([None, f"k{number}"]))
            if chance.random() < 0.2:
                log.append(events.Rejected(**about, request=f"r{number}", problem=PROBLEM))
            else:
                batches.append((about, spec, count := chance.randint(1, 4)))
                log.append(events.Admitted(**about, request=f"r{number}", count=count, spec=spec, deadline=1))
            continue
        batch, spec, count = chance.choice(batches)
        ids = [f"{batch['batch']}-{n}" for n in chance.sample(range(count), chance.randint(1, count))]
        about, attempt = batch | {"at": number, "node": chance.choice("ab"), "ids": ids}, chance.randint(1, 3)
        root, ticket = Root(layers=[chance.choice("ab") * 64]), Ticket(placer="x", serial=1)
        weighted = [
            (events.Assigned(**about, spec=spec, root=root, ticket=ticket, attempt=attempt), 6),
            (events.Refused(**about, attempt=attempt, reason="full"), 2),
            (events.Started(**about, keeper=number), 6),
            (events.Moved(**about, source=chance.choice("ab"), keeper=number, attempt=attempt), 1),
            (events.Joined(**batch, request=f"r{number}"), 1),
            (events.Used(**about), 1),
            (events.Paused(**about, freed=1), 2),
            (events.Resumed(**about), 2),
            (events.Violated(**about, kind=chance.choice(["limit", "crash"]), detail=""), 1),
            (events.Graded(**about, passed=chance.random() < 0.5), 1),
            (events.Stopping(**about), 0.5),
            (events.Ended(**about, ending="idle"), 1),
            (events.Closed(**about, ending="lost", problem=PROBLEM), 0.5),
        ]
        log += chance.choices(*zip(*weighted, strict=True))
    return log


def plain(state):
    """All that it holds, in a form that compares by value."""
    fields = [field.name for field in dataclasses.fields(Batch)]
    return {
        "batches": {key: [getattr(batch, name) for name in fields] for key, batch in state.batches.items()},
        "sandboxes": state.sandboxes,
        "live": state.live,
        "requests": {key: one.id if isinstance(one, Batch) else one for key, one in state.requests.items()},
        "keys": {key: batch.id for key, batch in state.keys.items()},
        "held": {project: tally for project, tally in state.held.items() if tally.sandboxes},
    }


def take(log, position, chance):
    """Each batch is copied at a moment of its own, with some of lifecycle's later events already applied."""
    start, parts = fold(log[:position]), []
    for key in start.batches:
        read = written = chance.randint(position, len(log))
        while written < len(log) and (log[written].writer == "lifecycle" or log[written].batch != key):
            if chance.random() < 0.2:
                break
            written += 1
        for part in checkpoints.parts([fold(log[:written]).batches[key]]):
            part.seen = read, written
            parts.append(part)
    return [unpack(pack(part)) for part in (*parts, *checkpoints.rejections(start.rejected([0, 1])))]


@pytest.mark.parametrize("seed", range(30))
def test_a_checkpoint_at_any_point_and_the_rest_give_the_whole(seed):
    chance = random.Random(seed)
    log = random_log(chance)
    whole = plain(fold(log))
    for position in (0, len(log), *chance.sample(range(len(log)), 3)):
        state, reader = State(), history.Rebuilt()
        for part in take(log, position, chance):
            part.restore(state)
            for summary in part.summaries():
                reader.apply(summary.model_dump(mode="json", exclude_none=True) | {"sequence": 0})
        for sequence, event in enumerate(log[position:], position + 1):
            state.apply(event, sequence)
            reader.apply(event.model_dump(mode="json", exclude_none=True) | {"sequence": sequence})
        assert plain(state) == whole
        assert reader.state.sandboxes == whole["sandboxes"]


@pytest.mark.parametrize("seed", range(10))
def test_shards_merge_and_drop(seed):
    log = random_log(random.Random(seed))
    first, second = (fold(event for event in log if event.batch.startswith(shard)) for shard in ("00", "01"))
    both = fold(log)
    together = State()
    for state in (first, second):
        together.merge(state)
    assert plain(together) == plain(both)
    both.drop([1])
    assert plain(both) == plain(first)


def test_every_field_of_a_sandbox_is_stored():
    assert {field.name for field in dataclasses.fields(Sandbox)} == {"id", "batch", *events.Alike.__annotations__}


def test_the_largest_batch_is_cut_into_messages():
    state = fold(
        [events.Admitted(project="p", batch="00", request="r", count=MAX_BATCH, spec=Spec(image="i"), deadline=1)]
    )
    for number, sandbox in enumerate(list(state.sandboxes.values())[:1500]):
        sandbox.problem = wire.Problem(kind="NotFound", message=f"{number:04}" * 1000)
    restored = State()
    for part in checkpoints.parts(state.batches.values()):
        wire.decode(checkpoints.Part, wire.encode(part)).restore(restored)
    assert restored.sandboxes == state.sandboxes


def test_an_id_that_was_forgotten_may_be_admitted_again():
    about = {"project": "p", "batch": "00ab"}
    first, again = (
        events.Admitted(**about, request="r", count=1, spec=Spec(image="i"), deadline=1, at=at) for at in (1, 9)
    )
    assert fold([first, again]).batches["00ab"].created_at == 1
    ended = events.Closed(**about, ids=["00ab-0"], ending="stopped", at=2)
    assert not fold([first, ended, first]).live
    assert fold([first, ended, again]).live["00ab-0"].batch.created_at == 9
