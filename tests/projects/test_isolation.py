"""One scope has no reach into another, through the SDK or with a plain NATS client."""

import asyncio
import json

import pytest

import dsec
from dsec_schemas import subjects
from tests.waiting import eventually


def assert_out_of_reach(sb, stranger):
    assert stranger.list() == stranger.list(job="j") == list(stranger.events(sandbox=sb.id)) == []
    assert not stranger.top().jobs
    assert not stranger.top().busiest
    for look in (stranger.attach, stranger.info, lambda name: list(stranger.trajectory(name))):
        with pytest.raises(dsec.NotFound):
            look(sb.id)
    stranger.job("j").stop()
    same_key = stranger.create(job="j", key="k", replay=True)
    assert same_key.id != sb.id
    assert same_key.run("cat /secret").exit_code == 1
    assert sb.run("cat /secret").stdout == "42\n"


def with_a_secret(client):
    sb = client.create(job="j", key="k")
    sb.run("echo 42 >/secret")
    return sb


def test_another_project_sees_no_sandbox_log_or_image(team, layer, tmp_path):
    owner, stranger = team().client("build"), team().client("admin")
    image = owner.images.add(layer, "private")
    assert_out_of_reach(with_a_secret(owner), stranger)
    assert {found.name for found in stranger.images.list()} - {"e2b-base:latest"} == {"python:latest"}
    for name in ("private", f"private@{image.digest}", f"@{image.digest}"):
        for use in (stranger.images.get, stranger.create, lambda name: stranger.images.tag(name, "stolen")):
            with pytest.raises(dsec.NotFound):
                use(name)


def test_a_run_token_has_no_reach_into_a_builders_work(team):
    ours = team()
    assert_out_of_reach(with_a_secret(ours.client("build")), ours.client("run"))


def test_a_parent_has_no_reach_into_a_subproject(team):
    assert_out_of_reach(with_a_secret(team(parent := team()).client("run")), parent.client("admin"))


def test_a_builder_oversees_its_projects_runs(team, cluster):
    builder, sb = (ours := team()).client("build"), with_a_secret(ours.client("run"))
    assert [found.id for found in builder.list(job="j")] == [builder.info(sb.id).id] == [sb.id]
    assert [step.call for step in builder.trajectory(sb.id)] == ["run('echo 42 >/secret')"]
    assert builder.attach(sb.id).files.read("/secret") == b"42\n"
    env = {"DSEC_TOKEN": ours.token("admin").token}
    assert "echo 42" in cluster.cli("trajectory", sb.id, env=env, check=True).stdout
    assert sb.id in cluster.cli("events", env=env | {"DSEC_ROLE": "run"}, check=True).stdout
    cluster.cli("stop", sb.id, env=env, check=True)
    assert builder.info(sb.id).ending == "stopped"
    with pytest.raises(dsec.InvalidRequest, match="own role"):
        dsec.Client(cluster.url, ours.token("run").token, role="build")


def test_the_server_keeps_a_token_to_its_subjects(team, cluster):
    ours, theirs = team(), team()
    token, colleague = ours.token("run"), ours.token("admin")
    own = f"{ours.name}--run"
    publish = [
        *(
            subject
            for scope in (ours.name, theirs.name, f"{theirs.name}--run", "default", subjects.SYSTEM)
            for subject in (
                subjects.create(scope),
                subjects.lifecycle(scope, "trajectory"),
                subjects.sandbox(scope, "00-0", "start"),
                subjects.images(scope, "list"),
                subjects.rollouts(scope, "attach"),
                f"{subjects.inbox(scope, colleague.id)}.x",
            )
        ),
        subjects.create(own, f"{colleague.id}.x"),
        subjects.projects(own, colleague.id, "issue"),
        subjects.images(own, "put"),
        subjects.trajectory(own, "00-0", "step"),
        subjects.event(own, 0, "node", "n0", "ended"),
        subjects.PROJECT_EVENTS,
        "$JS.API.STREAM.LIST",
    ]
    subscribe = [
        ">",
        "_INBOX.>",
        f"dsec.{own}.>",
        f"{subjects.inbox(own)}.>",
        f"{subjects.inbox(own, colleague.id)}.>",
        f"{subjects.inbox(theirs.name, token.id)}.>",
        subjects.sandbox(own, "*", "*"),
    ]

    async def main():
        errors = asyncio.Queue()
        async with await cluster.bus(token.token, error_cb=errors.put) as bus:
            for action, names in ((bus.publish, publish), (bus.subscribe, subscribe)):
                for subject in names:
                    await action(subject)
                    error = str(await asyncio.wait_for(errors.get(), 10))
                    assert "permissions violation" in error
                    assert subject.lower() in error

    asyncio.run(main())


def test_a_request_cannot_name_what_another_project_has(team, cluster, layer):
    owner, ours = team().client("build"), team()
    sb, digest, token = with_a_secret(owner), owner.images.add(layer, "private").layers[0], ours.token("admin")

    async def main():
        async with await cluster.bus(token.token) as bus:

            async def ask(subject, **request):
                reply = await bus.request(f"dsec.{ours.name}.{subject}", json.dumps(request).encode(), 20)
                return json.loads(reply.data)

            fork = {"id": "fork", "image": "fork", "origin": {"sandbox": sb.id, "checkpoint": "1"}}
            await bus.publish(subjects.create(ours.name), json.dumps(fork).encode())
            node = (await ask("images.worker"))["node"]
            for answer in (
                await ask("lifecycle.wait", request="fork"),
                await ask("lifecycle.stop", id=sb.id),
                await ask("lifecycle.blob", sandbox=sb.id, sequence=1),
                await ask("images.put", holder="h", name="stolen", layers=[digest], config={}),
                await ask(f"images.{node}.export", id="e", layer=digest),
            ):
                assert answer["error"]["kind"] == "NotFound"
            assert (await ask("lifecycle.trajectory", sandbox=sb.id))["sizes"] == []
            assert (await ask("lifecycle.layers"))["layers"] == []
            assert not (await ask("lifecycle.top", project=owner.project))["jobs"]

    asyncio.run(main())


def test_a_fork_starts_only_from_its_own_parents_state(team, cluster):
    tokens = [team().token("build") for _ in range(2)]
    parents = [cluster.client(token.token).create() for token in tokens]

    async def ask(token, subject, **request):
        async with await cluster.bus(token.token) as bus:
            if subject == "lifecycle.wait":
                fork, request = {"image": "fork", **request}, {"request": request["id"]}
                await bus.publish(subjects.create(token.project), json.dumps(fork).encode())
            reply = await bus.request(f"dsec.{token.project}.{subject}", json.dumps(request).encode(), 20)
            head, _, data = reply.data.partition(b"\n")
            return json.loads(head), data.decode()

    _, checkpoint = asyncio.run(ask(tokens[0], f"sandbox.{parents[0].id}.start", op="a-1", action={"kind": "fork"}))

    def problem(token, parent):
        request = {"id": "fork", "origin": {"sandbox": parent.id, "checkpoint": checkpoint}}
        (outcome,) = eventually(lambda: asyncio.run(ask(token, "lifecycle.wait", **request))[0]["items"])
        return outcome.get("problem", {}).get("kind")

    assert list(map(problem, tokens, parents)) == [None, "NotFound"]


def test_nothing_answers_outside_the_callers_inbox(team, cluster):
    token = (ours := team()).token("admin")
    sb = ours.client("build").create()
    requests = [
        subjects.create(ours.name),
        subjects.create(ours.name, f"{token.id}.x"),
        subjects.lifecycle(ours.name, "list"),
        subjects.images(ours.name, "list"),
        subjects.rollouts(ours.name, "find"),
        subjects.sandbox(ours.name, sb.id, "usage"),
        subjects.projects(ours.name, token.id, "list"),
    ]
    elsewhere = ["elsewhere", *(f"{subjects.inbox(scope)}.test" for scope in ("default", subjects.SYSTEM))]

    async def main():
        async with await cluster.bus() as watcher, await cluster.bus(token.token) as bus:
            watching = [await watcher.subscribe(subject) for subject in elsewhere]
            await watcher.flush()
            await watcher.flush()
            for subject in requests:
                for reply in elsewhere:
                    await bus.publish(subject, b"{}", reply)
            for subject in requests[2:]:
                await bus.request(subject, b"{}", 20)
            await asyncio.sleep(0.5)
            assert [subscription.delivered for subscription in watching] == [0, 0, 0]

    asyncio.run(main())
