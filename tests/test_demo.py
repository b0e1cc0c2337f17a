"""`make demo`, in a short form. It downloads a project from PyPI."""

import re
import subprocess
import sys
from pathlib import Path

DEMO = Path(__file__).parents[1] / "examples/patch_rewards.py"


def test_the_demo_rewards_only_right_patches_and_leaves_nothing_running(new_cluster):
    cluster = new_cluster()
    done = subprocess.run([sys.executable, DEMO, "--rollouts", "10"], env=cluster.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = re.findall(r"^ *(\w+: .*?) +(\d+) +(\d\.\d\d) +\S+ s +(.*?) *$", done.stdout, re.MULTILINE)
    table = {name: (int(runs), float(reward), outcome) for name, runs, reward, outcome in rows}
    assert table.pop("right: by arithmetic") == table.pop("right: by digits") == (2, 1, "455 passed")
    assert len(table) == 6 and {reward for _, reward, _ in table.values()} == {0}
    assert "failed" in table["wrong: forgets the teens"][2] and "failed" in table["wrong: forgets negatives"][2]
    assert (table["hostile: never returns"][2], table["hostile: eats memory"][2]) == ("timeout", "oom")
    assert not cluster.status()["running"]
