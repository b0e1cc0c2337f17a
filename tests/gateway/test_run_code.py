"""SandboxFusion's `/run_code`, asked the way verl asks: no header, and the secret in the URL."""

import asyncio
import base64
import json
from http.client import HTTPConnection

import aiohttp
import pytest

from dsec_schemas.fields import new_id
from tests import host
from tests.waiting import eventually


@pytest.fixture
def run(http, settings):
    del http.headers["X-API-Key"]

    def run(code, **fields):
        defaults = {"language": "python", "stdin": None, "memory_limit_MB": 1024, "files": {}, "fetch_files": []}
        answer = http.post(settings["DSEC_RUN_CODE_URL"], json={"code": code} | defaults | fields)
        assert answer.status_code == 200, answer.text
        return answer.json()

    return run


def test_code_with_input_and_files(run):
    answer = run(
        "open('out', 'wb').write(open('d/in', 'rb').read()[::-1]); print(int(input()) * 2)",
        stdin="21\n",
        files={"d/in": base64.b64encode(b"\xff\xfe\x00").decode(), "nothing": None},
        fetch_files=["out", "missing"],
    )
    assert (answer["status"], answer["compile_result"]) == ("Success", None)
    assert answer["run_result"].items() >= {"status": "Finished", "return_code": 0, "stdout": "42\n"}.items()
    assert answer["files"] == {"out": base64.b64encode(b"\x00\xfe\xff").decode()}


@pytest.mark.parametrize(
    ("code", "fields", "status", "return_code"),
    [
        ("1 // 0", {}, "Finished", 1),
        ("exit 3", {"language": "bash", "memory_limit_MB": -1}, "Finished", 3),
        ("while True: pass", {"run_timeout": 0.3}, "TimeLimitExceeded", None),
        ("b'x' * 2**29", {"memory_limit_MB": 64}, "Finished", 137),
    ],
)
def test_what_the_code_did_is_an_answer(run, code, fields, status, return_code):
    answer = run(code, **fields)
    assert answer["status"] == "Failed"
    assert (answer["run_result"]["status"], answer["run_result"]["return_code"]) == (status, return_code)


def test_none_of_256_callers_times_out_by_waiting(settings):
    """Together they sleep six times as long as one may run."""

    async def ask(session, number):
        body = {"code": f"import time; time.sleep(0.05); print({number})", "language": "python", "run_timeout": 2}
        async with session.post(settings["DSEC_RUN_CODE_URL"], json=body) as answer:
            return await answer.json()

    async def everyone():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            return await asyncio.gather(*(ask(session, number) for number in range(256)))

    answers = asyncio.run(everyone())
    assert {answer["status"] for answer in answers} == {"Success"}
    assert [int(answer["run_result"]["stdout"]) for answer in answers] == list(range(256))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"{", "JSON"),
        (b"\xff", "JSON"),
        (b"[" * 100_000, "JSON"),
        (b"{}", "code"),
        (b'{"code": "", "language": "cobol"}', "language"),
        (b'{"code": "", "run_timeout": 0}', "run_timeout"),
        (b'{"code": "", "files": {"a": "not base64!"}}', "base64"),
        (b'{"code": "", "files": {"../a": ""}}', "relative"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_names_its_cause(http, body, cause):
    answer = http.post("/run_code", content=body)
    assert answer.status_code == 400 and cause in answer.json()["message"]


def test_a_byte_order_mark_does_no_harm(http):
    assert http.post("/run_code", content=b'\xef\xbb\xbf{"code": "pass"}\r\n').json()["status"] == "Success"


def test_a_failed_compilation_has_no_run(client, http):
    with client.create() as sandbox:
        sandbox.files.write("/usr/bin/g++", "#!/bin/sh\necho a stand-in >&2; exit 4", mode=0o755)
        image = sandbox.snapshot(f"compiler-{new_id()}").name
    answer = http.post("/run_code", params={"image": image}, json={"code": "", "language": "cpp"}).json()
    assert (answer["status"], answer["run_result"]) == ("Failed", None)
    assert (
        answer["compile_result"].items() >= {"status": "Finished", "return_code": 4, "stderr": "a stand-in\n"}.items()
    )


def test_a_refusal_that_may_pass_is_a_504(client, http):
    project = client.projects.create(f"run-code-{new_id()}", memory="64MiB")
    key = client.tokens.create("run", project=project.name).token
    answer = http.post("/run_code", headers={"X-API-Key": key}, json={"code": ""})
    assert (answer.status_code, answer.json()["status"]) == (504, "SandboxError")
    assert "quota" in answer.json()["message"]


def test_a_caller_that_leaves_ends_its_call(http):
    body = json.dumps({"code": "import os; os.execvp('sleep', ['sleep', '7792'])", "run_timeout": 600})
    caller = HTTPConnection(http.base_url.host, http.base_url.port)
    caller.request("POST", "/run_code", body, {"X-API-Key": http.headers["X-API-Key"]})
    eventually(lambda: host.running("7792"))
    caller.close()
    eventually(lambda: not host.running("7792"))
