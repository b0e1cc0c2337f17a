"""The checker passes a real run without faults, and finds each way in which that run is then doctored."""

import asyncio
import copy
import types

import pytest

import dsec
from tests.conftest import temporary
from tests.faults import workload
from tests.faults.checker import Checker
from tests.faults.hosts import NODE_TIMEOUT, busybox
from tests.faults.schedule import Fault


@pytest.fixture(scope="module")
def recorded(request, tmp_path_factory):
    with temporary(request.session) as cluster:
        cluster.up()
        cluster.client().images.add(busybox(tmp_path_factory.mktemp("image")), "busybox")
        one_host = types.SimpleNamespace(
            client=lambda: dsec.AsyncClient(cluster.url, cluster.token), sandboxes=lambda node, working: []
        )
        asyncio.run(workload.play(one_host, run := workload.Run(100, []), "calm", []))
    return run


@pytest.fixture
def run(recorded):
    return copy.deepcopy(recorded)


def event(run, kind):
    return next(one for one in run.events if one["type"] == kind)


def command(run):
    return next(call for call in run.calls if call.verb == "run")


def again(run, kind, **changes):
    run.events.append(event(run, kind) | {"sequence": run.events[-1]["sequence"] + 1} | changes)


def share_a_key(run):
    for one in run.events:
        if one["type"] == "admitted":
            one["spec"]["key"] = "same"


def lose(run, error="SandboxLost"):
    """The sandbox of the last command, which gets the error."""
    call = max((call for call in run.calls if call.verb == "run"), key=lambda call: call.began)
    call.error, call.answer, run.endings[call.subject] = error, None, "lost"
    next(one for one in run.events if one["type"] == "ended" and call.subject in one["ids"])["ending"] = "lost"
    return call


DOCTORED = {
    "answered twice": lambda run: again(run, "admitted", batch="ff00"),
    "no caller got it": lambda run: again(run, "admitted", batch="ff00", request="other"),
    "whose start is not in the log": lambda run: run.events.remove(event(run, "started")),
    "never ended": lambda run: run.events.remove(event(run, "ended")),
    "ended twice": lambda run: event(run, "ended").update(ending="idle"),
    "had the key same": share_a_key,
    "lost or repeated in .*: \\[\\]": lambda run: command(run).answer.clear(),
    "lost or repeated": lambda run: command(run).answer.append(command(run).word),
    "trajectory .* 0 times": lambda run: run.steps[command(run).subject].clear(),
    "trajectory .* 2 times": lambda run: run.steps[command(run).subject].extend(run.steps[command(run).subject]),
    "ran twice: in": lambda run: again(run, "started", node="other"),
    "ran twice at once": lambda run: run.doubles.append(command(run).subject),
    "the log shows .* over the quota": lambda run: setattr(run, "quota", 2),
    "callers held .* over the quota": lambda run: setattr(run, "quota", 2),
    "no fault permits SandboxLost": lambda run: setattr(command(run), "error", "SandboxLost"),
    "no fault permits InfrastructureError": lambda run: setattr(command(run), "error", "InfrastructureError"),
    "no fault to blame": lose,
    "leaked: a mount": lambda run: run.leaks.append("a mount"),
}


def require_sound(run):
    assert not (findings := Checker(run).findings()), "\n".join(findings)


def test_a_real_run_is_sound_even_with_an_event_written_twice(run):
    again(run, "ended")
    again(run, "started")
    require_sound(run)


@pytest.mark.parametrize("finding", DOCTORED)
def test_a_doctored_run_is_caught(run, finding):
    DOCTORED[finding](run)
    with pytest.raises(AssertionError, match=finding):
        require_sound(run)


@pytest.mark.parametrize(
    ("fault", "age", "excuses"),
    [
        (Fault("kill", "n0", "keeper"), 0, True),
        (Fault("kill", "n0", "fuse"), 0, True),
        (Fault("cut", "n0", seconds=NODE_TIMEOUT), 0, True),
        (Fault("kill", "n0", "keeper"), 60, False),
        (Fault("kill", "n1", "keeper"), 0, False),
        (Fault("kill", "n0", "nodeagent"), 0, False),
        (Fault("cut", "n0", seconds=1), 0, False),
        (Fault("cut", "c0", seconds=NODE_TIMEOUT), 0, False),
    ],
    ids=str,
)
def test_only_its_own_fault_excuses_the_loss_of_a_sandbox(run, fault, age, excuses):
    fault.began = fault.ended = lose(run).began - age
    run.faults.append(fault)
    assert bool(Checker(run).findings()) != excuses
