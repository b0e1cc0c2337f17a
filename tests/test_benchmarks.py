"""The benchmarks' own logic, and one short run of them. No test here judges a timing."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies as st

from benchmarks.harness import guard, report, timing


@settings(derandomize=True, database=None)
@given(st.integers(1, 50_000))
def test_a_ramp_starts_small_and_never_leaps(target):
    steps = guard.ramp(target)
    assert steps[0] <= 100 and steps[-1] == target
    assert all(0 < after - before <= 1000 for before, after in zip([0, *steps], steps, strict=False))


def test_percentiles_are_by_nearest_rank():
    samples = list(range(200, 0, -1))
    assert [timing.percentile(samples, percent) for percent in (0, 50, 99, 100)] == [1, 100, 198, 200]


def test_the_guard_ends_all_the_work(monkeypatch, tmp_path):
    guard.Guard(tmp_path).check()
    monkeypatch.setattr("dsec.loadgen.guard.CEILING", 0)
    watching, done = guard.Guard(tmp_path), []
    with pytest.raises(guard.Overload, match="memory"):
        timing.repeat(lambda: done.append(watching.check()), 1000, 8)
    assert done == []


def test_an_advantage_above_one_is_always_better():
    figures = [
        report.Figure(measure, system, value, unit, "")
        for measure, unit in (("time", "ms"), ("rate", "MB/s"))
        for system, value in (("dsec", 2), ("Docker", 8))
    ]
    assert [report.advantage(figure, figures) for figure in figures] == [4, 1, 0.25, 1]


def test_a_command_line_is_compared_only_with_dockers():
    times = {"dsec": 1, "dsec, CLI": 8, "Docker": 2, "Docker, CLI": 4}
    figures = [report.Figure("time", system, value, "ms", "") for system, value in times.items()]
    assert [report.advantage(figure, figures) for figure in figures[:2]] == [2, 0.5]
    assert report.advantage(figures[1], figures[:3]) is None


def test_a_quick_run_measures_every_system_and_leaves_nothing(tmp_path):
    def cgroups():
        """Unlike `rglob`, a walk goes on when another test's cgroup vanishes under it."""
        return {top for top, _, _ in os.walk("/sys/fs/cgroup") if Path(top).name.startswith("dsec-docker-")}

    before, path = cgroups(), tmp_path / "figures.json"
    command = [sys.executable, "-m", "benchmarks", "--quick", "create", "--json", path]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    figures = json.loads(path.read_text())["figures"]
    assert {"dsec", "Docker", "bubblewrap"} <= {figure["system"] for figure in figures}
    assert all(f"| {figure['system']} | {report.number(figure['value'])} ms" in done.stdout for figure in figures)
    assert cgroups() <= before
