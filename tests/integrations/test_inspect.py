"""Inspect AI itself, on a real cluster."""

import asyncio
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import dsec
from tests.waiting import eventually

inspect_ai = pytest.importorskip("inspect_ai")
pytestmark = pytest.mark.usefixtures("connected")

from inspect_ai.dataset import Sample  # noqa: E402
from inspect_ai.model import ModelOutput, ModelUsage, get_model  # noqa: E402
from inspect_ai.solver import generate, use_tools  # noqa: E402
from inspect_ai.tool import bash, text_editor  # noqa: E402
from inspect_ai.util import ComposeConfig, SandboxEnvironmentSpec  # noqa: E402
from inspect_ai.util._sandbox import self_check  # noqa: E402

from dsec.integrations.inspect_ai import DsecSandboxEnvironment  # noqa: E402

# Root may read and write any file, here as in Docker, so three of the checks need another user. Two need `ps`.
CHECKED = """\
FROM python
COPY busybox /usr/local/bin/ps
RUN adduser --disabled-password --comment '' checker && install -d -o checker /work
USER checker
WORKDIR /work
"""


def calling(*calls):
    """A stand-in for the model, which makes these tool calls in turn."""

    def reply(messages, *_):
        turn = sum(message.role == "tool" for message in messages)
        done = turn == len(calls)
        output = ModelOutput.from_content("m", "done") if done else ModelOutput.for_tool_call("m", *calls[turn])
        output.usage = ModelUsage()
        return output

    return get_model("mockllm/model", custom_outputs=reply, memoize=False)


def evaluate(job, sandbox, model, samples=1, timeout=60):
    solver = [use_tools(bash(timeout=timeout), text_editor()), generate()]
    task = inspect_ai.Task([Sample("go") for _ in range(samples)], solver=solver, sandbox=sandbox, name=job)
    return inspect_ai.eval(task, model=model, display="none")[0]


def replies(sample):
    return [
        message.error.type if message.error else message.text for message in sample.messages if message.role == "tool"
    ]


def test_all_of_inspects_own_checks_pass(job):
    Path("Dockerfile").write_text(CHECKED)
    shutil.copy(shutil.which("busybox"), "busybox")

    async def check(names):
        environments = await DsecSandboxEnvironment.sample_init(job, "Dockerfile", {})
        try:
            assert "PID" in (await environments["default"].exec(["ps", "aux"])).stdout
            for name in names:
                (outcomes[name],) = await asyncio.gather(
                    getattr(self_check, name)(environments["default"]), return_exceptions=True
                )
        finally:
            await DsecSandboxEnvironment.sample_cleanup(job, None, environments, False)

    async def check_all():
        slow = [name for name in self_check.__all__ if "timeout" in name]
        await asyncio.gather(check(sorted({*self_check.__all__} - {*slow})), *(check([name]) for name in slow))

    outcomes = {}
    asyncio.run(check_all())
    assert outcomes == dict.fromkeys(self_check.__all__) and len(outcomes) >= 50


def test_the_example(example, client):
    assert "accuracy: 1.0" in example("inspect/powers.py")
    eventually(lambda: not client.list(job="powers"))


SLEEPER = """\
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

@solver
def sleep():
    async def solve(state, generate):
        await sandbox().exec(["sh", "-c", "touch /began; sleep 600"])
    return solve

@task
def {job}():
    return Task([Sample("go")], solver=sleep())
"""


def test_ctrl_c_in_inspects_command_line_leaves_nothing(job, client):
    Path("sleeper.py").write_text(SLEEPER.format(job=job))
    command = [Path(sys.executable).with_name("inspect"), "eval", "sleeper.py", "--sandbox", "dsec"]
    with subprocess.Popen([*command, "--model", "mockllm/model", "--display", "none"]) as inspect:
        try:
            eventually(lambda: any(sandbox.run("test -e /began").ok for sandbox in client.list(job=job)), 60)
            inspect.send_signal(signal.SIGINT)
            inspect.wait(60)
        finally:
            inspect.kill()
    eventually(lambda: not client.list(job=job))


def test_inspects_cleanup_stops_its_own_sandboxes_alone(job, client):
    asyncio.run(DsecSandboxEnvironment.sample_init(job, None, {}))
    with client.create(job=job) as other:
        asyncio.run(DsecSandboxEnvironment.cli_cleanup(None))
        eventually(lambda: [sandbox.id for sandbox in client.list(job=job)] == [other.id])


def test_a_models_mistakes_are_its_own_and_its_tools_work(job, client):
    model = calling(
        ("bash", {"command": "echo a\0b"}),
        ("bash", {"command": "sleep 60"}),
        ("bash", {"command": "ls /sys/class/net 2>/dev/null | grep -v lo; cat /proc/net/route | wc -l"}),
        ("text_editor", {"command": "create", "path": "/tmp/a.txt", "file_text": "edited"}),
        ("bash", {"command": "cat /tmp/a.txt"}),
    )
    log = evaluate(job, "dsec", model, timeout=3)
    assert log.status == "success", log.error
    null, late, routes, _, edited = replies(log.samples[0])
    assert (null, late, edited) == ("parsing", "timeout", "edited") and int(routes) <= 1
    eventually(lambda: not client.list(job=job))


def test_a_sandbox_that_is_gone_fails_the_sample_instead_of_scoring_it(job, client):
    def reply(*_):
        for sandbox in client.list(job=job):
            sandbox.stop()
        output = ModelOutput.for_tool_call("m", "bash", {"command": "true"})
        output.usage = ModelUsage()
        return output

    log = evaluate(job, "dsec", get_model("mockllm/model", custom_outputs=reply, memoize=False))
    assert log.status == "error" and "NotFound" in log.error.message


def test_a_revoked_token_fails_the_sample_instead_of_scoring_it(job, client, monkeypatch):
    token = client.tokens.create("admin").token
    monkeypatch.setenv("DSEC_TOKEN", token)

    async def check():
        environment = (await DsecSandboxEnvironment.sample_init(job, None, {}))["default"]
        with pytest.raises(PermissionError):  # Inspect hands these to the model
            await environment.write_file("/etc/passwd", "", user="nobody")
        client.tokens.revoke(token)
        with pytest.raises(dsec.PermissionDenied, match="revoked") as refusal:
            await environment.exec(["sleep", "60"])
        assert not isinstance(refusal.value, PermissionError)

    try:
        asyncio.run(check())
    finally:
        client.job(job).stop()


def test_a_dockerfile_from_windows_is_built_once_and_again_when_it_changes(job):
    for word in ("first", "second"):
        Path("Dockerfile").write_text(
            f"FROM python\nRUN echo {word} \\\n $(date +%N) >/made\n", "utf-8-sig", newline="\r\n"
        )
        log = evaluate(job, ("dsec", "Dockerfile"), calling(("bash", {"command": "cat /made"})), samples=3)
        (made,) = {replies(sample)[0] for sample in log.samples}
        assert made.split()[0] == word


def test_a_services_command_runs_and_is_waited_for(job, client):
    service = {
        "image": "python",
        "command": "sh -c 'sleep 0.3; echo $$GREETING >ready'",
        "healthcheck": {"test": "test -s ready"},
        "environment": ["GREETING=hello"],
        "working_dir": "/srv/app",
        "network_mode": "none",
        "mem_limit": "0.5gb",
        "x-dsec": {"disk": "1GiB"},
    }
    seen, model = [], calling(("bash", {"command": "cat /srv/app/ready"}))

    def reply(*args, scripted=model.api.outputs):
        seen.extend(client.list_info(job=job))
        return scripted(*args)

    model.api.outputs = reply
    log = evaluate(job, SandboxEnvironmentSpec("dsec", ComposeConfig(services={"default": service})), model)
    assert replies(log.samples[0]) == ["hello\n"]
    assert (seen[0].limits.memory, seen[0].limits.disk) == (2**29, 2**30)


@pytest.mark.parametrize(
    "lines, cause",
    [
        ("healthcheck: {test: 'echo sick; false', interval: 50ms}", "sick"),
        ("command: no-such-server", "no-such-server"),
    ],
)
def test_a_service_that_does_not_start_leaves_nothing(job, client, lines, cause):
    Path("compose.yaml").write_text(f"services:\n  app:\n    image: python\n    network_mode: none\n    {lines}\n")
    with pytest.raises(dsec.InvalidRequest, match=cause):
        asyncio.run(DsecSandboxEnvironment.sample_init(job, "compose.yaml", {}))
    eventually(lambda: not client.list(job=job))
