"""For an agent program in a worker sandbox: its own sandbox, the model and its reward.

This file needs Python 3.7 and its standard library, and nothing else. A worker has it on `PYTHONPATH`:

    import dsec_agent
    command = dsec_agent.chat([{"role": "user", "content": "List the files."}])["content"]
    dsec_agent.reward(dsec_agent.run(command).ok)

No call has a time limit of its own, since a worker may be paused for hours while it waits.
"""

from __future__ import annotations

import http.client
import json
import os
import urllib.parse
from typing import Any, NamedTuple


class Error(Exception):
    """A request that was refused. `status` is the HTTP status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Result(NamedTuple):
    status: str
    """One of exited, timeout, oom, signaled and crashed."""
    exit_code: int
    stdout: str
    stderr: str
    truncated: bool
    duration: float

    @property
    def ok(self) -> bool:
        return self.status == "exited" and self.exit_code == 0


def _send(method: str, path: str, body: bytes | None = None) -> bytes:
    connection = http.client.HTTPConnection(urllib.parse.urlsplit(os.environ["DSEC_AGENT_URL"]).netloc, timeout=None)
    try:
        connection.request(method, path, body)
        response = connection.getresponse()
        data = response.read()
    finally:
        connection.close()
    if response.status >= 400:
        raise Error(response.status, json.loads(data)["error"]["message"])
    return data


def _post(path: str, fields: dict[str, Any]) -> Any:
    return json.loads(_send("POST", path, json.dumps(fields).encode()))


def run(command: str | list[str], **options: Any) -> Result:
    """Run a command in the agent's sandbox.

    Options: timeout, stdin, cwd, env, user, login, max_output, merge_stderr, and `shell`, a name. Commands that
    give the same name share one shell, with its directory and variables.
    """
    answer = _post("/sandbox/run", {"command": command, **options})
    return Result(*(answer[name] for name in Result._fields))


def read(path: str) -> bytes:
    return _send("GET", "/sandbox/file?" + urllib.parse.urlencode({"path": path}))


def write(path: str, data: str | bytes) -> None:
    body = data.encode() if isinstance(data, str) else data
    _send("PUT", "/sandbox/file?" + urllib.parse.urlencode({"path": path}), body)


def chat(messages: list[dict[str, Any]], **options: Any) -> Any:
    """The assistant's next message. `options` are those of a chat completion, such as `tools`."""
    return _post("/v1/chat/completions", {"model": "policy", "messages": messages, **options})["choices"][0]["message"]


def reward(value: float, info: Any = None) -> None:
    """Report the rollout's reward, with any JSON data for the trainer. The last report counts."""
    _post("/reward", {"reward": float(value), "info": info})
