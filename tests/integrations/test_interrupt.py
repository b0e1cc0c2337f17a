"""Ctrl-C in a program that never closes what it opened."""

import signal
import subprocess
import sys

import pytest

from tests.waiting import eventually

PROGRAMS = {
    "minisweagent": """
from dsec.integrations.mini_swe_agent import DsecEnvironment
DsecEnvironment(sandbox={"job": job}, timeout=600).execute({"command": command})
""",
    "swerex": """
from swerex.runtime.abstract import Command
from dsec.integrations.swe_rex import DsecDeployment
asyncio.run((deployment := DsecDeployment(job=job)).start())
asyncio.run(deployment.runtime.execute(Command(command=command, shell=True)))
""",
}


@pytest.mark.parametrize("tool", PROGRAMS)
def test_ctrl_c_leaves_nothing(connected, client, job, tool):
    pytest.importorskip(tool)
    code = f"import asyncio\njob, command = {job!r}, 'touch /began; sleep 600'{PROGRAMS[tool]}"
    with subprocess.Popen([sys.executable, "-c", code]) as program:
        try:
            eventually(lambda: any(sandbox.run("test -e /began").ok for sandbox in client.list(job=job)), 60)
            program.send_signal(signal.SIGINT)
            program.wait(30)
        finally:
            program.kill()
    eventually(lambda: not client.list(job=job))
