import asyncio
import itertools
import json
import shutil
import sys
import textwrap
import time
from importlib import metadata
from pathlib import Path

import pytest
from openai.types.chat import ChatCompletion
from packaging.requirements import Requirement

import dsec
from dsec_schemas.rollouts import MAX_REPLY
from tests.waiting import eventually

numbers = itertools.count()
PRELUDE = """
import dsec_agent as agent, http.client, json, os, socket, threading, time
def say(text): return agent.chat([{"role": "user", "content": text}])["content"]
def send(method, path, body=None, **headers):
    connection = http.client.HTTPConnection(os.environ["DSEC_AGENT_URL"][7:])
    connection.request(method, path, body, headers)
    return connection
def fetch(*args, **headers):
    response = send(*args, **headers).getresponse()
    return response.status, json.load(response)
"""


class Run:
    """One job."""

    def __init__(self, client):
        self.client, self.name = client, f"hosted-{next(numbers)}"

    def start(self, code, key="k", agent=None, **options):
        sandbox = self.client.create(job=self.name, key=key, replay=True, **agent or {})
        files = {"/main.py": PRELUDE + textwrap.dedent(code)}
        self.client.rollouts.start(sandbox, "python3 -W ignore /main.py", files=files, **options)
        return sandbox

    def attach(self):
        return self.client.rollouts.attach(self.name)

    def serve(self, model=lambda request: "ok"):
        with self.attach() as trainer:
            return {rollout.key: rollout for rollout in trainer.serve(model)}

    def one(self, model=lambda request: "ok"):
        (rollout,) = self.serve(model).values()
        assert (rollout.ending, rollout.result.stderr, rollout.result.exit_code) == ("finished", "", 0)
        return rollout

    def states(self):
        return [info.state for info in self.client.list_info(job=self.name)]


@pytest.fixture
def run(client):
    yield (job := Run(client))
    client.job(job.name).stop()


def test_a_rollout_waits_paused_and_is_collected_until_acknowledged(run, client):
    code = """
        messages = [{"role": "user", "content": "go"}]
        for _ in range(3):
            messages.append(agent.chat(messages, temperature=0.5))
            messages.append({"role": "user", "content": agent.run(messages[-1]["content"]).stdout})
        agent.reward(0.5, {"worker has it": os.path.exists("/n")})
        print("done")
    """
    sandbox = run.start(code)
    eventually(lambda: run.states() == ["paused", "paused"])
    old = run.attach()
    (request,) = old.requests()
    assert (request.rollout, request.key, request.body["temperature"]) == (sandbox.id, "k", 0.5)
    assert old.requests(timeout=0.1) == old.finished(timeout=0) == []
    with pytest.raises(dsec.InvalidRequest, match="not finished"):
        old.acknowledge(sandbox.id)
    with run.attach() as new:
        assert new.requests() == [request]
        with pytest.raises(dsec.Superseded):
            old.answer(request, "echo stale")
        old.close()
        new.answer(request, "echo a >>/n; cat /n")
        new.answer(request, "echo a second answer")
    eventually(lambda: len(sandbox.trajectory()) == 2 and run.states() == ["paused", "paused"])
    rollout = run.one(lambda request: "echo b >>/n; cat /n")
    assert [message["content"] for message in rollout.messages][::2] == ["go", "a\n", "a\nb\n"]
    assert [len(turn.request["messages"]) for turn in rollout.turns] == [1, 3, 5]
    assert (rollout.reward, rollout.info, rollout.result.stdout) == (0.5, {"worker has it": False}, "done\n")
    assert run.states() == ["paused"]
    assert client.attach(rollout.id).files.read("/n") == b"a\nb\nb\n"
    with run.attach() as trainer:
        assert trainer.finished() == [rollout]
        trainer.acknowledge(rollout)
        trainer.acknowledge(rollout)
    assert run.start(code).id == sandbox.id
    assert (run.serve(), run.states()) == ({}, [])


def test_the_endings(run, client):
    hog = "python3 -c \"b'x' * 2**29\""
    run.start("raise SystemExit(3)", "bug")
    run.start("agent.reward(1); agent.run('sleep 100')", "slow", timeout=2)
    run.start("b'x' * 2**29", "worker-memory", memory="64MiB")
    run.start(f"agent.run({hog!r})", "agent-memory", {"memory": "64MiB"})
    run.start(f"agent.reward(agent.run({hog!r}).status == 'oom')", "survived", {"memory": "64MiB"})
    run.start("agent.run('rm /bin/bash /bin/sh'); agent.run('true'); agent.reward(0)", "wrecked")
    taken = run.start("say('take it'); agent.run('true'); agent.reward(1)", "taken")
    rollouts = run.serve(lambda request: client.attach(taken.id).stop() or "ok")
    assert {key: (rollout.ending, rollout.reward) for key, rollout in rollouts.items()} == {
        "bug": ("finished", None),
        "slow": ("timeout", 1),
        "worker-memory": ("oom", None),
        "agent-memory": ("oom", None),
        "survived": ("finished", 1),
        "wrecked": ("crashed", 0),
        "taken": ("infrastructure_error", None),
    }
    assert (rollouts["bug"].result.exit_code, "has ended" in rollouts["taken"].detail) == (3, True)


def test_a_servers_refusal_fails_one_request_and_its_retry_is_asked_anew(run):
    class TooLong(Exception):
        status_code = 400

    def model(_):
        if next(calls) == 1:
            raise TooLong("too long")
        return f"sample {next(samples)}"

    calls, samples = itertools.count(), itertools.count()
    code = """
        body = json.dumps({"messages": [{"role": "user", "content": "same"}]})
        for count in "001":
            status, reply = fetch("POST", "/v1/chat/completions", body, **{"x-stainless-retry-count": count})
            print(reply["choices"][0]["message"]["content"] if status == 200 else status)
    """
    run.start(code, user="nobody")
    assert run.one(model).result.stdout == "sample 0\n400\nsample 1\n"


def test_a_sandbox_that_is_gone_before_it_could_be_graded_is_our_failure(run, client):
    taken = run.start("say('take it')")
    assert run.serve(lambda request: client.attach(taken.id).stop() or "ok")["k"].ending == "infrastructure_error"


def test_the_time_limit_stands_still_while_nobody_is_attached(run):
    run.start("began = time.time(); say('hi'); agent.reward(time.time() - began)", timeout=3)
    eventually(lambda: run.states() == ["paused", "paused"])
    time.sleep(3.2)
    assert run.one().reward > 3


@pytest.fixture(scope="module")
def openai_layer(client, tmp_path_factory):
    """The installed `openai` and what it needs, as a layer."""
    with client.create() as sandbox:
        if not sandbox.run(["python3", "-V"]).stdout.startswith("Python {}.{}.".format(*sys.version_info)):
            pytest.skip("the compiled parts of openai are for another Python than the image's")
    target, names, seen = tmp_path_factory.mktemp("openai"), ["openai"], set()
    while names:
        package = metadata.distribution(names.pop())
        if package.name not in seen:
            seen.add(package.name)
            needs = map(Requirement, package.requires or ())
            names += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
            for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                source = Path(package.locate_file(top))
                (shutil.copytree if source.is_dir() else shutil.copy)(source, target / top)
    client.images.add(target, "openai:test", at="/opt/openai")
    return {"layers": ["openai:test"], "env": {"PYTHONPATH": "/opt/openai"}}


def test_the_real_openai_client(run, openai_layer):
    code = """
        import openai
        client = openai.OpenAI()
        model = client.models.list().data[0].id
        def ask(text): return {"model": model, "messages": [{"role": "user", "content": text}]}
        seen = [client.chat.completions.create(**ask("text")).choices[0].message.content]
        with_usage = {"stream": True, "stream_options": {"include_usage": True}}
        chunks = list(client.chat.completions.create(**ask("whole"), **with_usage))
        seen += ["".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)]
        seen += [chunks[-2].choices[0].finish_reason, chunks[-1].usage.total_tokens]
        with client.chat.completions.stream(**ask("tool")) as stream:
            choice = stream.get_final_completion().choices[0]
        seen += [choice.finish_reason, choice.message.tool_calls[0].function.arguments]
        seen += [chunk.choices[0].text for chunk in client.completions.create(model="m", prompt="p", stream=True)]
        try:
            client.chat.completions.create(**ask("long"))
        except openai.BadRequestError as error:
            seen.append(error.code)
        seen.append(client.with_options(timeout=0.5, max_retries=9).chat.completions.create(**ask("slow")).id)
        agent.reward(1, seen)
    """
    message = {"role": "assistant", "content": "a\n\ndata: é"}
    whole = {
        "id": "slow",
        "object": "chat.completion",
        "created": 1,
        "model": "m",
        "choices": [{"index": 0, "message": message, "finish_reason": "length", "token_ids": [7]}],
        "usage": {"prompt_tokens": 1, "completion_tokens": 2, "total_tokens": 3},
    }
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    answers = {"text": "plain", "whole": ChatCompletion(**whole), "tool": {"tool_calls": [call]}, "slow": whole}
    asked = []

    def model(request):
        assert "stream" not in request.body
        asked.append(text := request.messages[0]["content"] if request.messages else "prompt")
        if text == "long":
            raise dsec.ModelError("too long", code="context_length_exceeded")
        if text == "slow":  # the client gives up and retries meanwhile, as it does after a long pause
            time.sleep(1.5)
        return answers.get(text, "completed")

    run.start(code, **openai_layer)
    rollout = run.one(model)
    streamed = [message["content"], "length", 3, "tool_calls", '{"x": 1}', "completed"]
    assert rollout.info == ["plain", *streamed, "context_length_exceeded", "slow"]
    assert asked == ["text", "whole", "tool", "prompt", "long", "slow"]
    assert rollout.turns[1].response == whole


def test_files_shells_large_bodies_and_many_requests_at_once(run):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        data = os.urandom(5_000_000)
        agent.write("/a b&c", data)
        assert agent.read("/a b&c") == data
        assert agent.run("wc -c", stdin="x" * 3_000_000).stdout == "3000000\\n"
        agent.run("cd /usr; x=1", shell="s")
        assert agent.run("echo $PWD $x", shell="s").stdout == "/usr 1\\n"
        assert say("é" * 1_500_000) == "É" * 1_500_000
        with ThreadPoolExecutor(300) as pool:
            assert list(pool.map(say, [f"n{n}" for n in range(300)])) == [f"N{n}" for n in range(300)]
        assert agent.run(["python3", "-c", "import socket; socket.create_connection(('127.0.0.1', 9797))"]).exit_code
    """
    run.start(code)
    assert len(run.one(lambda request: request.messages[0]["content"].upper()).turns) == 301


def test_bad_requests_are_refused_and_the_loop_goes_on(run):
    code = """
        calls = [
            ("POST", "/sandbox/run", "{"),
            ("POST", "/sandbox/run", '{"command": "true", "sandbox": "other"}'),
            ("POST", "/sandbox/run", '{"command": "a\\\\u0000b"}'),
            ("GET", "/sandbox/file?path=/nope"),
            ("GET", "/sandbox/file"),
            ("PUT", "/sandbox/file?path=/f", bytes(17 << 20)),
            ("POST", "/reward", '{"reward": NaN}'),
            ("POST", "/v1/chat/completions", '{"messages": "hi"}'),
            ("POST", "/v1/chat/completions", "[" * 5000),
            ("POST", "/v1/embeddings", '{"stream": true}'),
            ("GET", "/"),
        ]
        seen = [fetch(*call)[0] for call in calls]
        socket.create_connection(("127.0.0.1", 9797)).close()
        with socket.create_connection(("127.0.0.1", 9797)) as raw:
            raw.sendall(b"\\0nonsense\\r\\n\\r\\n")
            seen.append(int(raw.recv(100).split()[1]))
        agent.reward(1, [*seen, say("still here")])
    """
    run.start(code)
    with run.attach() as trainer:
        (request,) = trainer.requests()
        for bad in (None, {"text": "x"}, {"choices": [{}]}, {"content": object()}, "x" * MAX_REPLY):
            with pytest.raises(dsec.InvalidRequest):
                trainer.answer(request, bad)
    assert run.one().info == [400, 400, 400, 404, 400, 413, 400, 400, 400, 400, 404, 400, "ok"]


def test_a_start_that_cannot_work_is_refused(run, client):
    with client.create() as keyless, pytest.raises(dsec.InvalidRequest, match="job and a key"):
        client.rollouts.start(keyless, "true")
    with pytest.raises(dsec.InvalidRequest, match="timeout"):
        run.start("", timeout=-1)
    with pytest.raises(dsec.InvalidRequest, match="job"):
        client.rollouts.attach("a.b")
    assert run.states() == ["running"]
    with pytest.raises(dsec.InvalidRequest, match="directory"):
        client.rollouts.start(client.list(job=run.name)[0], "true", files={"/etc": "not a file"})
    run.start("agent.reward(2)")
    assert run.one().reward == 2


def test_a_model_that_raises_loses_no_request(run, cluster):
    async def model(request):
        return json.dumps(1 / next(divisors))

    async def main():
        async with dsec.AsyncClient(cluster.url, cluster.token) as client, client.rollouts.attach(run.name) as trainer:
            with pytest.raises(ZeroDivisionError):
                await anext(trainer.serve(model))
            return [rollout.reward async for rollout in trainer.serve(model)]

    divisors = itertools.count()
    run.start("agent.reward(say('hi'))")
    assert asyncio.run(main()) == [1]


def test_leaving_serve_early_loses_no_rollout(run):
    for key in "ab":
        run.start("agent.reward(1)", key)
    eventually(lambda: run.states() == ["paused", "paused"])
    with run.attach() as trainer:
        first = next(trainer.serve(str))
        assert sorted(rollout.key for rollout in [first, *trainer.serve(str)]) == ["a", "b"]


def test_a_trainer_that_falls_silent_is_no_longer_attached(run, cluster):
    with dsec.Client(cluster.url, cluster.token) as doomed:
        trainer = doomed.rollouts.attach(run.name)
        run.start("agent.reward(say('hi') == 'ok')")
        assert (len(trainer.requests()), run.states()) == (1, ["running", "running"])
    eventually(lambda: run.states() == ["paused", "paused"])
    assert run.one().reward == 1


def test_restarts_of_the_services_lose_and_repeat_nothing(start_cluster):
    cluster = start_cluster()
    run, said = Run(cluster.client()), {}
    code = """
        for step in range(8):
            agent.run("cat >>/n; sleep 0.2", stdin=say(str(step)) + " " * 70_000 * (step % 2))
        agent.reward(1, agent.read("/n").decode().split())
    """
    for key in "abcd":
        run.start(code, key)
    eventually(lambda: set(run.states()) == {"paused"})
    cluster.kill("rollouts")
    victims = {3: "rollouts", 12: "nats", 24: "rollouts"}
    with run.attach() as trainer:
        count = itertools.count()
        while requests := trainer.requests(1):
            (request,), number = requests, next(count)
            if number % 2 and number in victims:  # while this trainer holds the request
                cluster.kill(victims[number])
            said.setdefault(request.key, []).append(word := f"word{number}")
            trainer.answer(request, word + "\n")
            if not number % 2 and number in victims:  # while the command runs
                cluster.kill(victims[number])
        first, *_ = trainer.finished()
        trainer.acknowledge(first)
        run.attach().close()
        cluster.kill("rollouts")
        with pytest.raises(dsec.Superseded):
            trainer.finished()
    rollouts = run.serve()
    assert len(rollouts) == 3
    assert {key: rollout.info for key, rollout in (rollouts | {first.key: first}).items()} == said
    assert {len(words) for words in said.values()} == {len(rollout.turns) for rollout in rollouts.values()} == {8}
