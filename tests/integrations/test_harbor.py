"""Harbor's own command line, on a real cluster. The `python` image stands in for its template's `ubuntu:24.04`."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from benchmarks.harness.tools import harbor_programs
from tests.waiting import eventually

ENVIRONMENT = "dsec.integrations.harbor:DsecEnvironment"
REWARD = "#!/bin/bash\nif {}; then echo 1; else echo 0; fi >/logs/verifier/reward.txt\n"
HAS_NETWORK = "grep -q eth0 /proc/net/route"
"""Looks, and sends nothing."""


@pytest.fixture(autouse=True)
def harbor(connected, client, monkeypatch):
    if not (programs := harbor_programs()):
        pytest.skip("Harbor is not installed: run `make test`")
    monkeypatch.setenv("PATH", f"{programs}:{os.environ['PATH']}")
    client.create("python").stop()
    client.images.tag("python", "ubuntu:24.04")


def results(job):
    found = [json.loads(path.read_text()) for path in Path("jobs", job).glob("*/result.json")]
    return {
        trial["task_name"]: (trial["exception_info"] or {}).get("exception_type")
        or trial["verifier_result"]["rewards"]["reward"]
        for trial in found
    }


def task(name, check, solution="", settings="", files=None):
    files = {"instruction.md": "Go.", "task.toml": settings, **(files or {"environment/Dockerfile": "FROM python\n"})}
    for path, text in {
        **files,
        "solution/solve.sh": f"#!/bin/bash\n{solution}",
        "tests/test.sh": REWARD.format(check),
    }.items():
        (file := Path("tasks", name, path)).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(text.encode())


def test_the_example_solves_a_task_from_the_template(example, client, job):
    example("harbor.sh", "--job-name", job)
    assert results(job) == {"example/greeting": 1}
    eventually(lambda: not client.list(job=job))


def test_a_job_of_different_tasks(client, job):
    task("unsolved", "test -e /answer")
    task("unbuildable", "true", files={"environment/Dockerfile": "FROM python\nRUN false\n"})
    task("slow", "test ! -e /late", "sleep 60; touch /late", "[agent]\ntimeout_sec = 1")
    task("services", "true", files={"environment/docker-compose.yaml": "services: {}"})
    task(
        "windows",
        "[[ $(cat /home/ada/who) == ada && -e /tmp/entered ]]",
        "whoami >who",
        files={
            "environment/Dockerfile": "\ufeffFROM python\r\nRUN useradd \\\r\n -m ada\r\n"
            "USER ada\r\nWORKDIR /home/ada\r\n"
            'ENTRYPOINT ["sh", "-c", "touch /tmp/entered; exec \\"$@\\"", "sh"]\r\n'
        },
    )
    task(
        "prebuilt",
        "[[ $(cat /srv/copy) == 'given set' ]]",
        "echo $(cat data) $WORD >copy",
        '[environment]\ndocker_image = "python"\nworkdir = "/srv"\nenv = {WORD = "set"}',
        {"environment/data": "given"},
    )
    task(
        "limited",
        "test $(cat /code) = 137",
        "python -c 'b\"x\" * 2**28'; echo $? >/code",
        "[environment]\nmemory_mb = 64\ncpus = 1",
    )
    task("open", HAS_NETWORK)
    task("closed", f"! {HAS_NETWORK}", settings='[environment]\nnetwork_mode = "no-network"')
    text = f"job_name: {job}\nenvironment:\n  import_path: {ENVIRONMENT}\ndatasets:\n  - path: tasks\n"
    Path("job.yaml").write_text(text, "utf-8-sig", newline="\r\n")

    done = subprocess.run(["harbor", "run", "-c", "job.yaml"], stdin=subprocess.DEVNULL, capture_output=True, text=True)

    solved = dict.fromkeys(["windows", "prebuilt", "limited", "open", "closed"], 1)
    failed = {"unbuildable": "SandboxBuildFailedError", "slow": "AgentTimeoutError", "services": "InvalidRequest"}
    assert results(job) == {**solved, **failed, "unsolved": 0}, done.stdout + done.stderr
    eventually(lambda: not client.list(job=job))


def test_options_narrow_the_network_and_keep_the_sandbox(client, job):
    task("kept", f"! {HAS_NETWORK}")
    options = ["--ek", "public=[]", "--ek", "build_network=[]", "--ek", 'sandbox={"pids": 77}', "--no-delete"]
    command = ["harbor", "run", "--path", "tasks", "--agent", "oracle", "--env", ENVIRONMENT, "--job-name", job]
    subprocess.run([*command, *options], stdin=subprocess.DEVNULL, check=True)
    (kept,) = client.list(job=job)
    assert (results(job), kept.info().state, kept.info().limits.pids) == ({"kept": 1}, "paused", 77)
    kept.stop()


@pytest.mark.parametrize("fault", ["ctrl-c", "gone"])
def test_an_interrupted_trial_has_no_reward_and_leaves_nothing(client, job, fault):
    task("long", "true", "touch /began; sleep 600")
    command = ["harbor", "run", "--path", "tasks", "--agent", "oracle", "--env", ENVIRONMENT, "--job-name", job]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as harbor:
        try:
            eventually(lambda: any(sandbox.run("test -e /began").ok for sandbox in client.list(job=job)), 60)
            harbor.send_signal(signal.SIGINT) if fault == "ctrl-c" else client.job(job).stop()
            harbor.wait(60)
        finally:
            harbor.kill()
    assert results(job) == {"long": "CancelledError" if fault == "ctrl-c" else "NotFound"}
    eventually(lambda: not client.list(job=job))
