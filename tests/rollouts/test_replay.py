import asyncio
import itertools
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import dsec
from tests.waiting import eventually

numbers = itertools.count()


@pytest.fixture
def claim(client):
    """Each call is a restarted trainer's."""
    job = f"replay-{next(numbers)}"
    yield lambda **options: client.create(job=job, key="task/1", replay=True, **options)
    client.job(job).stop()


def test_the_trajectory_outlives_the_sandbox(client):
    big = random.Random(1).randbytes(3_000_000)
    with client.create(secrets={"TOKEN": 'hun"ter2'}) as sb:
        assert sb.run("echo $TOKEN; exit 3").stdout == 'hun"ter2\n'
        sb.files.write("/big", big)
        sb.run(["echo", 'hun"ter2'], stdin='hun"ter2')
        with pytest.raises(dsec.NotFound):
            sb.files.read("/nope")
        assert sb.record("reply", lambda: {"text": ("hi", 1)}) == {"text": ["hi", 1]}
        sb.files.write("/huge", bytes(17 << 20))
        sb.spawn("sleep 300")
    steps = sb.trajectory()
    assert [step.kind for step in steps] == ["command", "write", "command", "read", "record", "write", "command"]
    assert (steps[0].result.stdout, steps[0].result.exit_code) == ("[secret TOKEN]\n", 3)
    assert (steps[1].input, steps[4].value) == (big, {"text": ["hi", 1]})
    assert isinstance(steps[3].error, dsec.FileNotFound)
    assert (steps[5].whole, steps[5].input) == (False, b"")
    lines = [step.to_json() for step in steps]
    assert json.loads(lines[0])["command"] == "echo $TOKEN; exit 3"
    assert "ter2" not in "".join(lines[:1] + lines[2:] + [step.call for step in steps]) + str(list(client.events()))


def episode(sb, tmp_path, length=None):
    shell, process = sb.shell(), sb.spawn("cat >>/n; echo fed")
    calls = [
        lambda: sb.record("model", random.random),
        lambda: sb.run("echo a >>/n; echo $RANDOM $TOKEN").stdout,
        lambda: shell.run("x=$RANDOM; echo b >>/n; echo $x").stdout,
        lambda: process.write("c\n"),
        lambda: sb.files.write("/big", bytes(2_000_000)),
        lambda: len(sb.files.read("/big")),
        lambda: sb.files.exists("/up"),
        lambda: sb.files.upload(tmp_path / "tree", "/up"),
        process.close_stdin,
        lambda: process.wait().stdout,
        lambda: shell.run("echo $x").stdout,
        shell.close,
        lambda: sb.files.read_text("/n"),
    ]
    (tmp_path / "tree").mkdir(exist_ok=True)
    (tmp_path / "tree/f").write_text("written anew by each run")
    return [call() for call in calls[:length]]


def test_a_restart_at_every_step_repeats_none(claim, tmp_path):
    seen = []
    for length in range(14):
        sb = claim(secrets={"TOKEN": "hunter2"})
        results = episode(sb, tmp_path, length)
        assert results[: len(seen)] == seen
        seen = results
    assert (seen[-1], seen[2], seen[6]) == ("a\nb\nc\n", seen[10], False)
    assert "hunter2" in seen[1]
    sb.stop()
    ended = claim(secrets={"TOKEN": "hunter2"})
    assert episode(ended, tmp_path) == seen
    with pytest.raises(dsec.NotFound, match="ended"):
        ended.run("true")


def test_a_running_command_is_joined_and_the_old_handle_is_shut_out(claim, client):
    old, command = claim(), "echo x >>/n; until [ -e /go ]; do sleep 0.02; done; cat /n"
    outsider = client.attach(old.id)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(old.run, command)
        eventually(lambda: outsider.files.exists("/n"))
        old.pause()
        new = claim()
        second = pool.submit(new.run, command)
        eventually(lambda: new.info().state == "running")
        for call in (lambda: old.run("true"), old.stop, old.pause):
            with pytest.raises(dsec.Superseded):
                call()
        with old:
            pass
        outsider.files.write("/go", "")
        assert second.result().stdout == "x\n"
        assert isinstance(first.exception(), dsec.Superseded | None)


def test_a_cancelled_rollout_pauses_with_its_command(cluster):
    async def rollout(client, timeout):
        async with asyncio.timeout(timeout), client.create(job="cancelled", key="k", replay=True) as sb:
            return sb, await sb.run("echo x >>/n; sleep 1.5; cat /n")

    async def main():
        async with dsec.AsyncClient(cluster.url, cluster.token) as client:
            with pytest.raises(TimeoutError):
                await rollout(client, 1)
            assert [info.state for info in await client.list_info(job="cancelled")] == ["paused"]
            sb, result = await rollout(client, 60)
            assert (result.stdout, (await sb.info()).state) == ("x\n", "ended")

    asyncio.run(main())


def test_a_transfer_that_was_cut_off_is_done_again(claim, tmp_path):
    def preempt(_):
        raise Preempted

    (tmp_path / "f").write_bytes(random.Random(2).randbytes(5_000_000))
    with pytest.raises(Preempted):
        claim().files.upload(tmp_path / "f", "/f", progress=preempt)
    for _ in range(2):
        sb = claim()
        sb.files.upload(tmp_path / "f", "/f")
        assert sb.files.read("/f") == (tmp_path / "f").read_bytes()
    assert [step.kind for step in sb.trajectory()] == ["upload", "read"]


class Preempted(Exception):
    pass


def test_a_different_call_diverges(claim):
    sb = claim(memory="1GiB")
    sb.run("echo one")
    sb.files.write("/f", "one")
    sb = claim()
    with pytest.raises(dsec.TrajectoryDiverged, match=r"(?s)echo one.*echo two"):
        sb.run("echo two")
    assert sb.run("echo one", timeout=5).ok
    with pytest.raises(dsec.TrajectoryDiverged, match="input differs"):
        sb.files.write("/f", "two")
    with pytest.raises(dsec.TrajectoryDiverged, match="memory"):
        claim(memory="2GiB")


def test_calls_that_overlapped_may_come_in_another_order(claim):
    commands = [
        f"touch /{mine}; until [ -e /{other} ]; do sleep 0.01; done; echo {mine}" for mine, other in ("ab", "ba")
    ]
    with ThreadPoolExecutor() as pool:
        list(pool.map(claim().run, commands))
    for order in (commands, commands[::-1]):
        sb = claim()
        assert [sb.run(command).stdout for command in order] == [f"{command[-1]}\n" for command in order]


def test_a_replayed_fork_gives_the_same_children(claim):
    seen = []
    for _ in range(3):
        parent = claim()
        parent.run("echo base >/n")
        children = parent.fork(2) + parent.fork(1)
        seen.append([(child.id, child.key, child.run("echo $RANDOM >>/n; cat /n").stdout) for child in children])
        if len(seen) == 2:
            parent.stop()
    assert seen[0] == seen[1] == seen[2]
    assert [key for _, key, _ in seen[0]] == ["task/1/fork0/0", "task/1/fork0/1", "task/1/fork1/0"]


def test_record_runs_on_the_callers_thread_and_takes_plain_data(claim, cluster):
    sb = claim()
    assert sb.record("thread", threading.get_ident) == threading.get_ident()
    with pytest.raises(dsec.InvalidRequest, match="JSON"):
        sb.record("object", object)

    async def main():
        async with dsec.AsyncClient(cluster.url, cluster.token) as client:
            return await (await client.attach(sb.id)).record("awaited", lambda: asyncio.sleep(0, "x" * 2_000_000))

    assert len(asyncio.run(main())) == 2_000_000


def test_a_job_pauses_resumes_and_stops(client):
    client.create_many(20, job="whole")
    job = client.job("whole")
    for act, states in [(job.pause, {"paused"}), (job.resume, {"running"}), (job.stop, set())]:
        act()
        assert {info.state for info in client.list_info(job="whole")} == states


def test_a_record_may_overlap_other_calls_make_its_own_or_fail(cluster):
    async def rollout(client):
        sb = await client.create(job="records", key="k", replay=True, secrets={"KEY": "two\nlines"})

        async def slow():
            return (await sb.run('sleep 0.2; echo "$KEY" $RANDOM')).stdout

        with pytest.raises(ZeroDivisionError):
            await sb.record("fails", lambda: 1 / 0)
        value, result = await asyncio.gather(sb.record("slow", slow), sb.run("echo $RANDOM"))
        return value, result.stdout

    async def main():
        async with dsec.AsyncClient(cluster.url, cluster.token) as client:
            first, second = await rollout(client), await rollout(client)
            assert first == second and first[0].startswith("two\nlines")
            await client.job("records").stop()

    asyncio.run(main())


def test_what_ended_in_an_error_replays_with_its_output(claim):
    for _ in range(2):
        sb = claim()
        assert next(sb.spawn("echo ready; sleep 300").stream()).data == b"ready\n"
        (unused,) = sb.fork(drop_processes=True)
        unused.stop()
        with pytest.raises(dsec.InvalidRequest, match="Unicode"):
            sb.run("echo \udcff")
        sb.stop()


def test_of_two_clients_with_one_key_the_newer_wins(cluster, client):
    older = client.create(job="rivals", key="k", replay=True)
    with cluster.client().create(job="rivals", key="k") as newer:
        assert newer.id == older.id and newer.run("true").ok
        with pytest.raises(dsec.Superseded):
            older.run("true")


def test_a_secret_that_truncation_cuts_stays_out(client):
    with client.create(secrets={"S": "abcdefghijklmnopqrst"}) as sb:
        sb.run("printf $S; seq 99; printf $S", max_output=30)
    assert sb.trajectory()[0].result.stdout == "*" * 30
