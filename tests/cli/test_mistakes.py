"""A user's mistake gets its cause, and no traceback."""

import subprocess
import sys

import pytest

from dsec import cli


@pytest.mark.parametrize(
    ("args", "code", "cause"),
    [
        (["run", "no-such-image", "true"], 125, "no-such-image"),
        (["run", "--memory", "lots", "python", "true"], 125, "memory"),
        (["run", "--timeout", "0", "python", "true"], 125, "timeout"),
        (["run", "python", "no-such-program"], 127, "no-such-program"),
        (["run", "python", "echo", "\udcff"], 125, "nicode"),
        (["run", "python"], 2, "COMMAND"),
        (["run", "-e", "NOT_SET_HERE", "python", "true"], 2, "NOT_SET_HERE"),
        (["create", "--job", "a.*"], 125, "wildcards"),
        (["exec", "nope", "true"], 125, "nope"),
        (["exec", "a.>", "true"], 125, "wildcards"),
        (["cp", "a", "b"], 2, "SANDBOX:PATH"),
        (["stop"], 2, "--all"),
        (["up", "--nodes", "-1"], 2, "--nodes"),
        (["frobnicate"], 2, "frobnicate"),
    ],
)
def test_the_cause_is_named(cluster, args, code, cause):
    done = cluster.cli(*args, errors="replace")
    assert (done.returncode, done.stdout) == (code, "")
    assert cause in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("command", ["ps", "env", "status"])
def test_with_no_cluster_the_remedy_is_named(new_cluster, command):
    done = new_cluster().cli(command)
    assert done.returncode and "`dsec up`" in done.stdout + done.stderr and "Traceback" not in done.stderr


def test_a_wrong_token_is_named(cluster):
    done = cluster.cli("ps", env={"DSEC_URL": cluster.url, "DSEC_TOKEN": "default.wrong"})
    assert done.returncode == 125 and "token" in done.stderr


def test_a_command_loads_only_what_it_uses(cluster):
    done = cluster.cli("run", "python", "true", env={"PYTHONPROFILEIMPORTTIME": "1"}, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    unused = {"aiohttp.client", "rich", "requests", "dsec.rollouts", "dsec_schemas.events", "dsec_schemas.projects"}
    assert "dsec.sandbox" in loaded and not loaded & unused


def test_help_lists_every_command_and_loads_nothing_heavy():
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "dsec.cli", "-h"], capture_output=True, text=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in loaded and not loaded & {"asyncio", "nats", "pydantic", "rich"}
    for name in cli.COMMANDS:
        assert f"\n  {name} " in done.stdout
        assert cli.dsec.get_command(None, name).help
