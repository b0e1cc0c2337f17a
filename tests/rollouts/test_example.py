"""The short form of examples/rollouts. Its own check fails it if a step was lost or ran twice."""

import subprocess
import sys
from pathlib import Path

import pytest

PREEMPT = Path(__file__).parents[2] / "examples/rollouts/preempt.py"


@pytest.mark.parametrize("way", ["fast-forward", "hosted"])
def test_a_trainer_that_is_killed_ten_times_runs_every_step_once(cluster, way):
    command = [sys.executable, PREEMPT, way, "--tasks=3", "--forks=4", "--steps=10", "--kills=10"]
    done = subprocess.run(command, env=cluster.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("SIGKILL") == done.stdout.count("SIGTERM") == 5
    assert "12 rollouts finished through 10 kills; all 120 steps ran once" in done.stdout
