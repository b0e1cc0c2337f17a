import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.harness.tools import OFFLINE

EXAMPLES = Path(__file__).parents[2] / "examples/integrations"


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    """The tools reach nothing outside, and write only to the test's directory."""
    for name, value in OFFLINE.items():
        monkeypatch.setenv(name, value)
    for name in [name for name in os.environ if name.startswith("XDG_")] + ["NO_PROXY", "DOCKER_CONFIG", "HF_HOME"]:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def connected(cluster, monkeypatch):
    """The adapters find the cluster as a user's would."""
    monkeypatch.setenv("DSEC_URL", cluster.url)
    monkeypatch.setenv("DSEC_TOKEN", cluster.token)


@pytest.fixture
def example(connected):
    def run(name, *args):
        command = ["bash" if name.endswith(".sh") else sys.executable, EXAMPLES / name, *args]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.fixture
def job():
    return f"t{os.urandom(5).hex()}"
