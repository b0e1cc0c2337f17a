"""Plain NATS and JSON, as docs/subjects.md has them, with nothing from the SDK."""

import contextlib
import itertools
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import nats
import uvloop
from nats.aio.client import Client

from benchmarks.interfaces import HOME, Interface
from benchmarks.systems import expect
from benchmarks.systems.sdk import Dsec
from dsec_schemas import dialing, subjects
from dsec_schemas.rights import Holder
from dsec_schemas.wire import CHUNK


@dataclass
class Bus(Interface):
    client: Client
    scope: str
    finish: Callable[[Any], Any]
    name: str = "dsec, NATS"
    lacks: tuple[str, ...] = ("tree", "snapshot")
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    def _ask(self, subject: str, data: bytes = b"", **request: Any) -> tuple[Any, bytes]:
        payload = b"\n".join([json.dumps(request).encode(), data])
        reply = self.finish(self.client.request(f"dsec.{self.scope}.{subject}", payload, timeout=30))
        head, _, data = reply.data.partition(b"\n")
        expect((answer := json.loads(head)).get("error"), None)
        return answer, data

    def _name(self) -> str:
        return f"plain-{next(self._numbers)}"

    def _output(self, sandbox: str, op: str, progress: Any, data: bytes) -> Iterator[bytes]:
        """An operation's stdout, from this answer on. It must succeed, and print no error."""
        while True:
            expect(data[progress["stdout_size"] :], b"")
            yield data
            if "exit" in progress:
                break
            progress, data = self._ask(f"sandbox.{sandbox}.read", op=op, offsets=[progress["starts"][0] + len(data), 0])
        expect(progress["exit"]["code"], 0)
        self._ask(f"sandbox.{sandbox}.release", ops=[op])

    def _operate(self, sandbox: str, **action: str) -> Iterator[bytes]:
        op = self._name()
        return self._output(sandbox, op, *self._ask(f"sandbox.{sandbox}.start", op=op, action=action))

    def create(self, image: str | None = None) -> str:
        request = {"id": os.urandom(8).hex(), "image": image or "python"}
        self.finish(self.client.publish(f"dsec.{self.scope}.create", json.dumps(request).encode()))
        while not (outcomes := self._ask("lifecycle.wait", request=request["id"])[0]["items"]):
            pass
        expect(outcomes[0].get("problem"), None)
        return str(outcomes[0]["id"])

    def ids(self) -> list[str]:
        return [info["id"] for info in self._ask("lifecycle.list")[0]["items"]]

    def pause(self, sandbox: str) -> None:
        self._ask(f"sandbox.{sandbox}.pause")

    def resume(self, sandbox: str) -> None:
        self._ask(f"sandbox.{sandbox}.resume")

    def stop(self, sandbox: str) -> None:
        self._ask(f"sandbox.{sandbox}.stop")

    def run(self, sandbox: str, command: str) -> bytes:
        return b"".join(self._operate(sandbox, kind="command", command=command))

    def put(self, sandbox: str, source: Path) -> None:
        op, action = self._name(), {"kind": "write", "path": f"{HOME}/{source.name}"}
        with source.open("rb") as file:
            more = len(block := file.read(CHUNK)) == CHUNK
            answer = self._ask(f"sandbox.{sandbox}.start", block, op=op, action=action, more_input=more, detach=more)
            while more:
                more = len(block := file.read(CHUNK)) == CHUNK
                write: dict[str, Any] = {"op": op, "id": self._name(), "close": not more}
                while self._ask(f"sandbox.{sandbox}.write", block, **write)[0]["state"] == "full":
                    pass
        expect(b"".join(self._output(sandbox, op, *answer)), b"")

    def get(self, sandbox: str, target: Path) -> None:
        with target.open("wb") as file:
            file.writelines(self._operate(sandbox, kind="read", path=f"{HOME}/{target.name}"))

    def diff(self, sandbox: str) -> list[str]:
        return [line[1:] for line in b"".join(self._operate(sandbox, kind="diff")).decode().split("\0")[:-1]]


@contextlib.contextmanager
def plain(system: Dsec) -> Iterator[Interface]:
    holder = Holder.of(token := system.env["DSEC_TOKEN"])
    scope, servers = holder.scopes[0], dialing.servers(system.env["DSEC_URL"])
    with contextlib.closing(uvloop.new_event_loop()) as loop:
        connecting = nats.connect(servers, inbox_prefix=subjects.inbox(scope, holder.id), **dialing.login(token))
        client = loop.run_until_complete(connecting)
        try:
            yield Bus(client, scope, loop.run_until_complete)
        finally:
            loop.run_until_complete(client.close())
