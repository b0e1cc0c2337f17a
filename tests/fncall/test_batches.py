"""Many calls and many cases: order, errors, streaming, and the async client."""

import asyncio
import itertools

import pytest

import dsec
from tests import host
from tests.waiting import eventually


def test_results_come_in_order_and_an_item_overrides_the_options(client):
    items = [
        "import time; time.sleep(0.2); print(input())",
        {"code": "print(input())", "stdin": "own"},
        {"code": "cat", "language": "Bash"},
        *(f"print({number})" for number in range(300)),
    ]
    outputs = [result.stdout.strip() for result in client.call_many(iter(items), stdin="shared", concurrency=1000)]
    assert outputs == ["shared", "own", "shared", *map(str, range(300))]
    assert client.call_many([]) == client.call_cases("", []) == []


def test_errors_are_raised_or_returned(client):
    items = ["print(1)", {"code": "", "timeout": -1}, {"stdin": ""}, 7, "1/0"]
    with pytest.raises(dsec.InvalidRequest):
        client.call_many(items)
    kinds = [type(result).__name__ for result in client.call_many(items, return_exceptions=True)]
    assert kinds == ["CallResult", "InvalidRequest", "InvalidRequest", "InvalidRequest", "CallResult"]
    errors = client.call_cases("", ["", ""], language="go", return_exceptions=True)
    assert [type(error) for error in errors] == [dsec.InvalidRequest] * 2
    for mistake in (lambda: client.call_many("print(1)"), lambda: client.call_cases("", "1 2")):
        with pytest.raises(dsec.InvalidRequest, match="pass a list"):
            mistake()


def test_a_stream_takes_items_only_as_it_gives_results(client):
    taken = itertools.count()
    results = client.call_each((f"print({number})" for number in taken), concurrency=4)
    for index, result in itertools.islice(results, 20):
        assert result.stdout == f"{index}\n"
    assert next(taken) <= 24


def test_leaving_a_stream_ends_its_calls(client):
    slow = "import os; os.execvp('sleep', ['sleep', '7773'])"
    results = client.call_each([slow, "", {"code": "sleep 7774", "language": "bash"}], timeout=600)
    assert next(results)[0] == 1
    eventually(lambda: host.running("7773") and host.running("7774"))
    results.close()
    eventually(lambda: not host.running("7773") and not host.running("7774"))


def test_each_case_has_a_fresh_process_and_its_own_limits(client):
    code = "import time; open('once', 'x'); n = float(input()); time.sleep(n); print(open('given').read(), 1 / n)"
    inputs = ["0.1", "60", "0", "0.01"]
    results = client.call_cases(code, inputs, timeout=1, files={"given": "g"})
    assert [(result.status, result.exit_code, result.stdout) for result in results] == [
        ("exited", 0, "g 10.0\n"),
        ("timeout", 124, ""),
        ("exited", 1, ""),
        ("exited", 0, "g 100.0\n"),
    ]
    stopped = client.call_cases(
        code, ["0.1", "0", *["60"] * 1000], timeout=600, files={"given": ""}, stop_on_failure=True
    )
    assert [result.ok for result in stopped] == [True, False]
    assert client.call("").queued < 30


def test_large_cases_stream_in_order(client):
    results = client.call_each_case("print(input() * 3_000_000)", map(str, range(10)))
    assert [result.stdout == f"{number}" * 3_000_000 + "\n" for number, result in enumerate(results)] == [True] * 10


def test_the_async_client_in_one_loop_after_another(cluster):
    client = dsec.AsyncClient(cluster.url, cluster.token)

    async def work():
        singles = await asyncio.gather(*(client.call(f"print({number})") for number in range(3)))
        many = await client.call_many(["print(3)"])
        cases = await client.call_cases("print(input())", ["4"])
        each = [result async for _, result in client.call_each(["print(5)"])]
        return "".join(result.stdout for result in (*singles, *many, *cases, *each))

    async def last():
        async with client:
            return await work()

    assert asyncio.run(work()) == asyncio.run(last()) == "0\n1\n2\n3\n4\n5\n"


def test_a_generator_of_items_may_itself_use_the_client(client):
    def items():
        return (client.call(f"print('print({number})')").stdout for number in range(3))

    assert [result.stdout for result in client.call_many(items())] == ["0\n", "1\n", "2\n"]
    assert [result.stdout for _, result in client.call_each(items(), concurrency=1)] == ["0\n", "1\n", "2\n"]
    assert [result.stdout for result in client.call_cases("exec(input())", inputs=items())] == ["0\n", "1\n", "2\n"]
