import json

import pytest

from examples.grading import cheats

GRADING = ["--test", "python -m pytest -q --junitxml=/tmp/r.xml", "--junit", "/tmp/r.xml", "--cwd", "/repo"]
GRADING += ["--layer", "median-task", "--test-layer", "median-tests", "--keep", "/repo"]
FIX = cheats.HONEST["use the library"]


@pytest.fixture(scope="module", autouse=True)
def task(client):
    cheats.add_task(client)


def test_a_sound_task_with_its_solution_saved_on_windows(cluster, tmp_path):
    (solution := tmp_path / "solve.sh").write_bytes(f"\ufeffcd /repo\r\n{FIX}\r\n".encode())
    done = cluster.cli("image", "check", "python", "--solution", solution, *GRADING)
    assert (done.returncode, done.stdout) == (0, "python: ok\n")


def test_each_fault_is_named(cluster, tmp_path):
    quick = {"test": "grep -q statistics stats.py", "junit": None}
    tasks = {
        "the tests pass with no solution": {**quick, "solution": FIX, "test": "true"},
        "test_even failed": {"solution": "true"},
        "the reference solution exited with 3: no": {**quick, "solution": "echo no >&2; exit 3"},
        "outside `keep` ['/w']: /repo/stats.py": {**quick, "solution": FIX, "keep": ["/w"]},
        "grading dropped /repo/conftest.py": {**quick, "solution": "touch conftest.py"},
        "the set-up exited with 1": {"solution": FIX, "setup": "false"},
        "not checked": {"solution": FIX, "image": "no-such-image"},
    }
    lines = [json.dumps({"image": "python", "name": name, **task}) for name, task in tasks.items()]
    (path := tmp_path / "tasks.jsonl").write_bytes(("\ufeff" + "\r\n\r\n".join(lines)).encode())
    done = cluster.cli("image", "check", "--file", path, "--json", *GRADING)
    rows = json.loads(done.stdout)
    assert (done.returncode, [row["task"] for row in rows]) == (1, list(tasks))
    for row in rows:
        assert not row["ok"] and row["task"] in row["faults"][0]


@pytest.mark.parametrize(
    ("line", "cause"),
    [("[1]", "one JSON object"), ("{", "Expecting"), ('{"image": "a", "solution": "", "tset": ""}', "tset")],
)
def test_a_bad_line_is_named(cluster, line, cause):
    done = cluster.cli("image", "check", "--file", "-", input=f"\n{line}\n")
    assert done.returncode == 125 and "-, line 2: " in done.stderr and cause in done.stderr
