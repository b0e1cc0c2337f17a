"""What the platform did wrong never passes for the code's own failure."""

import json
from concurrent.futures import ThreadPoolExecutor

import e2b
import pytest
from e2b.exceptions import SandboxNotRunningException

from tests import host
from tests.waiting import eventually


def test_a_dead_keeper_is_no_exit_code(start_cluster, http, monkeypatch):
    own = start_cluster()
    printed = json.loads(own.cli("env", "--json", check=True).stdout)
    for name in ("E2B_API_URL", "E2B_SANDBOX_URL", "E2B_API_KEY"):
        assert name == "E2B_API_KEY" or printed[name].startswith("http://127.0.0.1:")
        monkeypatch.setenv(name, printed[name])

    sandbox = e2b.Sandbox.create()
    command = sandbox.commands.run("sleep 100", background=True)
    host.kill(own, "dsec_nodeagent.keeper")
    for call in (command.wait, lambda: sandbox.commands.run("true"), lambda: sandbox.files.exists("/")):
        with pytest.raises(SandboxNotRunningException, match="lost"):
            call()
    assert not sandbox.is_running()

    with ThreadPoolExecutor(1) as thread:
        body = {"code": "import os; os.execvp('sleep', ['sleep', '7791'])", "run_timeout": 60}
        answer = thread.submit(http.post, printed["DSEC_RUN_CODE_URL"], json=body)
        eventually(lambda: host.running("7791"))
        host.kill(own, "dsec_nodeagent.keeper")
        assert (answer.result().status_code, answer.result().json()["status"]) == (504, "SandboxError")
    assert http.post(printed["DSEC_RUN_CODE_URL"], json={"code": ""}).json()["status"] == "Success"
