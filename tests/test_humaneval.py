"""OpenAI's HumanEval, each problem in a sandbox of its own."""

import gzip
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def problems():
    if not (data := os.environ.get("DSEC_TEST_DATA")):
        pytest.skip("set DSEC_TEST_DATA to a directory that holds HumanEval.jsonl.gz")
    with gzip.open(Path(data, "HumanEval.jsonl.gz"), "rt", encoding="utf-8") as lines:
        loaded = [json.loads(line) for line in lines]
    assert len(loaded) == 164
    return loaded


def attempt_all(client, problems, solution):
    def attempt(problem, sandbox):
        program = f"{problem['prompt']}{solution(problem)}\n{problem['test']}\ncheck({problem['entry_point']})\n"
        with sandbox:
            sandbox.files.write("/tmp/check.py", program.encode())
            return problem["task_id"], sandbox.run(["python3", "/tmp/check.py"], timeout=60)

    results = {}
    for half in (problems[::2], problems[1::2]):  # other tests run meanwhile, and all of them stay under 200 sandboxes
        sandboxes = client.create_many(len(half), "python")
        assert len({sandbox.id for sandbox in sandboxes}) == len(half)
        with ThreadPoolExecutor(8) as pool:
            results.update(pool.map(attempt, half, sandboxes))
    return results


def test_every_reference_solution_passes(client, problems):
    results = attempt_all(client, problems, lambda problem: problem["canonical_solution"])
    assert len(results) == 164
    assert {task: result.stderr for task, result in results.items() if not result.ok} == {}


def test_every_empty_solution_fails_its_check(client, problems):
    results = attempt_all(client, problems, lambda _: "    return None\n")
    assert len(results) == 164
    for task, result in results.items():
        assert (result.status, result.exit_code) == ("exited", 1), task
        assert ", in check\n" in result.stderr, task
