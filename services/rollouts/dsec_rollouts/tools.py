"""The agent's sandbox, as its worker sees it: commands and files over HTTP."""

import contextlib
from typing import Any

from dsec.channel import Channel, as_bytes
from dsec.files import AsyncFiles
from dsec.operation import Operation
from dsec_rollouts.port import Refusal, Request, Response
from dsec_schemas import wire
from dsec_schemas.operations import MAX_OUTPUT, Action, Command, FileCall, Start
from dsec_schemas.trajectories import MAX_DATA


class Run(Command):
    stdin: str = ""


class Once(Operation):
    """An operation with a name of our choice. Started again after a restart, it joins the first."""

    def __init__(self, channel: Channel, op_id: str, action: Action) -> None:
        super().__init__(channel, op_id, Start(op=op_id, action=action))
        self._writer = "once"

    async def launch(self) -> None:
        """Start it detached. Its reads then never resume a paused sandbox, the first included."""
        await self.start(detach=True)
        self._waiting = True


class Tools:
    def __init__(self, agent: Channel) -> None:
        self._agent = agent

    def _once(self, request: Request, action: Action, until_answered: contextlib.ExitStack) -> Operation:
        """The keeper holds the result until the worker has it."""
        return until_answered.enter_context(Once(self._agent, f"call{request.number}-0", action))

    async def run(self, request: Request, until_answered: contextlib.ExitStack) -> Response:
        asked = wire.decode(Run, bytes(request.body))
        if asked.max_output > MAX_OUTPUT:
            raise Refusal(400, f"max_output is at most {MAX_OUTPUT:,} here")
        command = Command(**asked.model_dump(exclude={"stdin"}))
        result = await self._once(request, command, until_answered).run(as_bytes(asked.stdin))
        fields = ("status", "exit_code", "stdout", "stderr", "truncated", "duration", "fresh_shell")
        return Response.of({name: getattr(result, name) for name in fields})

    async def write(self, request: Request, until_answered: contextlib.ExitStack) -> Response:
        call = wire.build(FileCall, kind="write", **_place(request))
        await self._once(request, call, until_answered).run(memoryview(request.body))
        return Response.of({})

    async def read(self, request: Request) -> Response:
        """A keeper drops what it has sent of a file, so after a restart this reads it again."""
        data = await AsyncFiles(self._agent).read(**_place(request), max_size=MAX_DATA)
        return Response(200, data, "application/octet-stream")


def _place(request: Request) -> dict[str, Any]:
    if "path" not in request.query:
        raise Refusal(400, "name the file with ?path=")
    return {"path": request.query["path"], "user": request.query.get("user")}
