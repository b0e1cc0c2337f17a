"""Template builds through E2B's SDK, and the Dockerfile that they become."""

import asyncio
import socket
import time
from types import SimpleNamespace

import e2b
import pytest
from e2b import Template
from hypothesis import given, settings, strategies as st

import dsec
from dsec.building import words
from dsec.building.dockerfile import parse
from dsec_gateway.e2b import progress, startup
from dsec_gateway.e2b.recipes import Recipe, Step, dockerfile
from dsec_schemas.fields import new_id
from tests.waiting import eventually


def test_a_template_is_built_and_started(create, tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/a.txt").write_text("a")
    (tmp_path / "it's $b.txt").write_text("b")
    name, log = f"team/built-{new_id()}", []
    template = (
        Template(file_context_path=tmp_path)
        .from_base_image()
        .set_workdir("/srv/work")
        .copy("app", "app")
        .copy("*.txt", "/opt/", user="root", mode=0o600)
        .set_envs({"PATH": "/extra:$PATH", "SAID": 'a "b" \\'})
        .run_cmd("whoami | tee first", user="root")
        .run_cmd("whoami >second\necho done")
        .set_start_cmd("sleep 0.2; touch /tmp/up; exec sleep 1000", "test -e /tmp/up")
    )
    Template.build(template, name, cpu_count=1, memory_mb=512, on_build_logs=lambda entry: log.append(entry.message))
    assert "done" in log and Template.exists(name) and not Template.exists(f"{name}x")
    sandbox = create(name)
    shown = sandbox.commands.run('ls /tmp/up; cat first second app/a.txt; echo "$SAID"; stat -c "%n %U %a" /opt/* app')
    assert shown.stdout == """/tmp/up\nroot\nuser\naa "b" \\\n/opt/it's $b.txt root 600\napp user 755\n"""
    assert sandbox.get_info().memory_mb == 512
    (child,) = sandbox.fork()
    assert len(child.commands.list()) == 1 and child.kill()
    Template.assign_tags(name, ["v1", "v2"])
    Template.remove_tags(name, "v2")
    assert [tag.tag for tag in Template.get_tags(name)] == ["latest", "v1"]


def test_a_failed_step_is_reported():
    with pytest.raises(e2b.BuildException, match=r"code 7\nuser"):
        Template.build(Template().from_image("python").run_cmd("whoami; exit 7"), f"failed-{new_id()}")


def test_no_name_makes_the_gateway_read_or_fetch(create, http, tmp_path):
    """The registry is a listener of the test's own, which nobody may call."""
    with socket.create_server(("127.0.0.1", 0)) as registry:
        registry.setblocking(False)
        remote = f"127.0.0.1:{registry.getsockname()[1]}/image"
        for name in (f"docker://{remote}", f" docker://{remote}", f"oci:{tmp_path}", str(tmp_path), remote):
            with pytest.raises(e2b.SandboxException, match="no image"):
                create(name)
            with pytest.raises(e2b.BuildException, match=r"no image|cannot be"):
                Template.build(Template().from_image(name), f"refused-{new_id()}")
            assert http.post("/run_code", params={"image": name}, json={"code": ""}).status_code in (400, 404)
        with pytest.raises(BlockingIOError):
            registry.accept()


TEXT = st.text(st.sampled_from("ab \t\r\n\\\"'$#=<-[],é"), min_size=1, max_size=12)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.sampled_from(["RUN", "COPY", "ENV", "WORKDIR", "USER"]), TEXT, TEXT)
def test_a_callers_text_stays_an_argument(tmp_path_factory, kind, first, second):
    args = {"RUN": [first], "ENV": ["NAME", first]}.get(kind, [first, second])
    steps = [Step(type=kind, args=args, files_hash="0" * 64), Step(type="USER", args=["last"])]
    path = tmp_path_factory.getbasetemp() / "recipe"
    try:
        path.write_text(dockerfile(Recipe(from_template="t", steps=steps), None, {}))
    except dsec.InvalidRequest:
        assert kind != "RUN"
        return
    ((instruction, last),) = [stage.instructions for stage in parse(path).stages]
    assert (instruction.name, list(last.words)) == (kind, ["last"])
    if kind == "RUN":
        assert instruction.words[-1] == first
    elif kind == "COPY":
        assert set(instruction.flags) == {"from", "chown"} and words.expand(instruction.words[-1], {}) == second
    elif kind != "USER" and "$" not in first:
        assert words.expand(instruction.words[-1], {}) == first


def test_a_build_s_status_outlives_the_gateway(client, cluster, http):
    name = f"kept-{new_id()}"
    build = http.post("/v3/templates", json={"name": name, "memoryMB": 256}).json()["buildID"]
    path = f"/templates/{name}/builds/{build}"

    def status():
        return http.get(f"{path}/status").json()

    cluster.kill("gateway")
    assert status()["status"] == "waiting"
    assert [http.post(f"/v2{path}", json={"fromTemplate": "base"}).status_code for _ in range(2)] == [202, 400]
    eventually(lambda: status()["status"] == "ready")
    cluster.kill("gateway")
    assert status()["status"] == "ready"
    assert client.images.get(name).config.env[startup.MEMORY] == "256"


def test_builds_that_were_left_fail_and_are_swept(client, cluster, monkeypatch):
    project = client.projects.create(f"builds-{new_id()}")
    token, now = client.tokens.create("build", project=project.name).token, time.time()

    async def main():
        async with dsec.AsyncClient(cluster.url, token) as own:
            for status in ("waiting", "building", "ready"):
                await progress.save(own, status, progress.Record(names=["a"], size=startup.Size(), status=status))
            assert await progress.sweep(own) == 2
            monkeypatch.setattr(progress, "time", SimpleNamespace(time=lambda: now + 200))
            assert await progress.sweep(own) == 1
            assert "gateway has stopped" in (await progress.load(own, "building")).failure
            monkeypatch.setattr(progress, "time", SimpleNamespace(time=lambda: now + 4000))
            assert await progress.sweep(own) == 0
            assert not [image for image in await own.images.list() if image.name.startswith(progress.RECORDS)]

    asyncio.run(main())
