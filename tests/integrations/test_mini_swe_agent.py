"""mini-swe-agent itself, on a real cluster. It is imported late, since that writes to the user's home."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import dsec
from benchmarks.harness.registry import private_registry
from tests.images.samples import Sample, busybox
from tests.waiting import eventually

CLASS = "dsec.integrations.mini_swe_agent.DsecEnvironment"
SUBMIT = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


@pytest.fixture(autouse=True)
def environment(connected, offline):
    get = pytest.importorskip("minisweagent.environments").get_environment
    return lambda **config: get({"environment_class": CLASS, **config})


def test_the_example_gives_each_task_its_own_image(example, client):
    example("mini_swe_batch.py")
    predictions = json.loads(Path("results/preds.json").read_text())
    assert sorted(predictions) == ["add", "total"]
    for name, prediction in predictions.items():
        assert f"+++ b/{name}.py" in prediction["model_patch"] and "+    return a + b" in prediction["model_patch"]
    eventually(lambda: not client.list(job="results"))


def test_the_models_mistakes_are_observations_and_ours_are_not(environment, monkeypatch):
    monkeypatch.setenv("PASSED_ON", "hush-hush")
    env = environment(cwd="/repo", env={"A": "a"}, forward_env=["PASSED_ON", "ABSENT"])
    output = env.execute({"command": "echo $A $PASSED_ON $PWD >&2; exit 3"})
    assert output == {"output": "a hush-hush /repo\n", "returncode": 3, "exception_info": ""}
    assert env.sandbox.trajectory()[0].output[0] == b"a [secret PASSED_ON] /repo\n"
    late = env.execute({"command": "sleep 60"}, timeout=0.2)
    assert (late["returncode"], late["extra"]["exception_type"]) == (-1, "TimeoutExpired")
    assert "NUL" in env.execute({"command": "echo \0"})["exception_info"]
    env.cleanup()
    with pytest.raises(dsec.NotFound):
        env.execute({"command": "true"})


def test_a_task_that_the_platform_failed_has_no_prediction(client, job):
    """The model's stand-in does one step and runs out of steps, which is its own failure."""
    client.create("python").stop()
    client.images.tag("python", job)
    tasks = {"unsolved": job, "unstarted": f"oci:{Path('absent').absolute()}"}
    rows = [{"instance_id": name, "image_name": image, "problem_statement": ""} for name, image in tasks.items()]
    Path("tasks").mkdir()
    Path("tasks/test.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    turn = {"role": "assistant", "content": "", "extra": {"actions": [{"command": "true"}]}}
    options = [
        "--subset",
        "tasks",
        "--split",
        "test",
        "-o",
        "out",
        "-m",
        "scripted",
        "--model-class",
        "deterministic",
        "-c",
        "swebench.yaml",
    ]
    options += ["-c", "agent.step_limit=1", "-c", f"model.outputs={json.dumps([turn])}"]
    subprocess.run([sys.executable, "-m", "dsec.integrations.mini_swe_agent", *options], check=True)
    assert list(json.loads(Path("out/preds.json").read_text())) == ["unsolved"]
    assert "unstarted" in next(Path("out").glob("exit_statuses*")).read_text()


def test_a_bad_timeout_is_not_blamed_on_the_model(environment):
    with pytest.raises(ValueError, match="timeout"):
        environment(timeout=0)


def test_secrets_stay_out_of_the_saved_config(environment):
    env = environment(sandbox={"secrets": {"KEY": "hush-hush"}})
    assert env.execute({"command": "echo $KEY"})["output"] == "hush-hush\n"
    assert "hush-hush" not in json.dumps(env.serialize())


def test_an_environment_that_is_dropped_stops_its_sandbox(environment, client):
    sandbox = environment().sandbox.id
    eventually(lambda: client.info(sandbox).ending == "stopped")


@pytest.mark.parametrize(
    "config", [{"run_args": ["--rm", "--memory=1g"]}, {"memory": "1g"}, {"sandbox": {"memory": "x"}}]
)
def test_no_setting_is_ignored(environment, config):
    with pytest.raises((dsec.InvalidRequest, ValueError), match="memory"):
        environment(**config)


def test_a_name_that_the_project_lacks_comes_from_its_registry(environment, tmp_path, job):
    if not shutil.which("docker-registry"):
        pytest.skip("docker-registry is not installed")
    with private_registry(tmp_path / "registry") as address:
        Sample([busybox()], {"Env": ["FROM=registry", "PATH=/bin"]}).push(address, job)
        env = environment(image=f"{address}/{job}", interpreter=["sh", "-c"])
    assert env.execute({"command": "echo $FROM"})["output"] == "registry\n"


def test_its_command_line_takes_the_class_and_a_config_from_windows(client, job):
    turn = {"role": "assistant", "content": "", "extra": {"actions": [{"command": f"echo {SUBMIT}; echo $WORD"}]}}
    model = {"model_class": "deterministic", "outputs": [turn]}
    config = f"environment:\n  env: {{WORD: inside}}\n  sandbox: {{job: {job}}}\nmodel: {json.dumps(model)}\n"
    Path("ours.yaml").write_text(config, "utf-8-sig", newline="\r\n")
    command = [Path(sys.executable).with_name("mini"), "--environment-class", CLASS, "-c", "mini.yaml"]
    options = ["-c", "ours.yaml", "--model", "scripted", "--task", "Go.", "--yolo", "-o", "o.json"]
    options.append("--exit-immediately")
    env = os.environ | {"MSWEA_CONFIGURED": "true"}
    subprocess.run([*command, *options], env=env, stdin=subprocess.DEVNULL, check=True)
    assert json.loads(Path("o.json").read_text())["info"]["submission"] == "inside\n"
    eventually(lambda: not client.list(job=job))
