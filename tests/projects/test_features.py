"""Everything works in a project other than `default`."""

import urllib.request

import pytest

import dsec
from tests.waiting import eventually


@pytest.mark.parametrize("role", ["run", "build"])
def test_running(team, layer, role):
    ours = team(sandboxes=10, storage="1GiB")
    ours.client("build").images.add(layer, "tests", at="/tests")
    client = ours.client(role)

    sb = client.create(job="j", key="k")
    assert {image.name for image in client.images.list()} - {"e2b-base:latest"} == {"python:latest", "tests:latest"}
    sb.files.write("/srv/a", b"x" * 100_000)
    token = sb.run("head -c 8 /dev/urandom | od -x").stdout
    sb = client.create(job="j", key="k", replay=True)
    sb.files.write("/srv/a", b"x" * 100_000)
    assert sb.run("head -c 8 /dev/urandom | od -x").stdout == token
    assert len(next(iter(client.trajectory(sb.id))).input) == 100_000

    assert sb.grade("test -f /srv/a && grep ours /tests/note", keep=["/srv"], layers=["tests"]).passed
    assert sb.grade("grep ours /tests/note", layers=["tests"], mode="in_place").passed
    assert sb.fork()[0].files.stat("/srv/a").size == 100_000
    sb.spawn("python3 -m http.server 8000 -d /srv")
    eventually(lambda: sb.run("python3 -c \"import socket; socket.create_connection(('localhost', 8000))\"").ok)
    with sb.forward(8000) as forward:
        assert len(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{forward.url}/a").read()) == 1e5

    assert client.call("def f(x): return x + 1", function="f", args=[1]).value == 2
    assert "j" in client.top().jobs
    assert {event["type"] for event in client.events(sandbox=sb.id)} >= {"admitted", "assigned", "started"}

    agent = client.create(job="hosted", key="k", replay=True)
    program = "import dsec_agent as a; a.reward(a.run(a.chat([])['content']).exit_code)"
    client.rollouts.start(agent, "python3 /main.py", files={"/main.py": program})
    with client.rollouts.attach("hosted") as trainer:
        assert [rollout.reward for rollout in trainer.serve(lambda _: "exit 7")] == [7]


def test_building_takes_a_build_token(team, layer):
    builder, runner = (ours := team()).client("build"), ours.client()
    (layer / "Dockerfile").write_text("FROM python\nCOPY note /\nRUN cp /note /copy\n")
    builder.images.build(layer, "built")
    builder.create("built").snapshot("snap")
    runner.images.prefetch("snap")
    sb = runner.create("snap")
    assert sb.files.read("/copy") == b"ours"
    for change in (
        lambda: runner.images.add(layer, "built"),
        lambda: runner.images.tag("python", "built"),
        lambda: runner.images.remove("built"),
        lambda: sb.snapshot("built"),
        runner.images.gc,
    ):
        with pytest.raises(dsec.PermissionDenied, match="build or admin token"):
            change()
    assert sb.run("true").ok
