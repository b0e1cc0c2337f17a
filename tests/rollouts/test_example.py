"""The short form of examples/rollouts. Its own check fails it if a step was lost or ran twice."""

import subprocess
import sys
from pathlib import Path

import pytest

PREEMPT = Path(__file__).parents[2] / "examples/rollouts/preempt.py"


@pytest.mark.parametrize("way", ["fast-forward", "hosted"])
def test_a_trainer_that_is_killed_again_and_again_runs_every_step_once(cluster, way):
    command = [sys.executable, PREEMPT, way, "--tasks=3", "--forks=4", "--steps=6", "--kills=4"]
    done = subprocess.run(command, env=cluster.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert min(done.stdout.count("SIGKILL"), done.stdout.count("SIGTERM")) >= 2
    assert "12 rollouts finished" in done.stdout
    assert "all 72 steps ran once" in done.stdout
