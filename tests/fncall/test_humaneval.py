"""OpenAI's HumanEval through `call_many`."""

import pytest

from tests.test_humaneval import problems  # noqa: F401 - a fixture


@pytest.fixture
def attempt(client, problems):  # noqa: F811
    def attempt(solution):
        form = "{prompt}{solution}\n{test}\ncheck({entry_point})\n"
        results = client.call_many(
            [form.format(**item, solution=solution or item["canonical_solution"]) for item in problems]
        )
        assert len(results) == 164
        return results

    return attempt


def test_every_reference_solution_completes(attempt):
    assert [result for result in attempt(None) if not result.completed] == []


def test_no_wrong_solution_completes(attempt):
    assert all(not result.completed and ", in check\n" in result.stderr for result in attempt("    return None\n"))


@pytest.mark.parametrize("leave", ["import sys; sys.exit(0)", "import os; os._exit(0)"])
def test_no_early_exit_completes(attempt, leave):
    assert {(result.exit_code, result.completed) for result in attempt(f"    {leave}\n")} == {(0, False)}
