"""Hosted agent loops: programs that run on the platform, and wait there for a trainer to answer their requests."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from importlib import resources
from typing import Any

from dsec.blocking import Blocking, blocking, blocking_as
from dsec.channel import Data
from dsec.connection import Connection
from dsec.opening import opening
from dsec.replay import skipped_by_replay
from dsec.rollouts.trainer import AsyncTrainer, Trainer
from dsec.sandbox import AsyncSandbox, Sandbox
from dsec_schemas import rollouts, subjects, wire
from dsec_schemas.errors import InvalidRequest
from dsec_schemas.operations import Command

CLIENT_DIRECTORY = "/tmp/.dsec"
MAX_PROGRAM_OUTPUT = 1 << 20
_URL = f"http://127.0.0.1:{rollouts.PORT}"
_VARIABLES = {
    "DSEC_AGENT_URL": _URL,
    "OPENAI_BASE_URL": f"{_URL}/v1",
    "OPENAI_API_BASE": f"{_URL}/v1",
    "OPENAI_API_KEY": "unused",
}


class AsyncRollouts:
    def __init__(self, connection: Connection, create: Callable[..., Awaitable[AsyncSandbox]]) -> None:
        self._connection, self._create = connection, create

    async def start(
        self,
        /,
        sandbox: AsyncSandbox | Sandbox,
        program: str | Sequence[str],
        *,
        files: Mapping[str, Data] | None = None,
        timeout: float | None = 3600,
        image: str = "python",
        **options: Any,
    ) -> str:
        """Run `program` in a new worker sandbox, from which it drives `sandbox`. Returns the rollout's id.

        `sandbox` needs a job and a key. It has one rollout, so a restarted trainer may call this again. `files`
        are written in the worker first. `timeout` does not run during a pause. `options` are those of `create`.
        """
        connection, agent = self._connection, sandbox.aio if isinstance(sandbox, Sandbox) else sandbox
        command = wire.build(Command, command=program, timeout=timeout, max_output=MAX_PROGRAM_OUTPUT)
        if taken := {"job", "key", "replay"} & options.keys():
            raise InvalidRequest(f"a worker takes no {min(taken)}: that comes from the agent's sandbox")
        find = rollouts.Find(id=agent.id)
        if (await connection.ask(subjects.rollouts(connection.project, "find"), find, rollouts.Found))[0].found:
            return agent.id
        info = await agent._channel.require_alive()
        if not info.job or not info.key:
            raise InvalidRequest(f"sandbox {agent.id} needs a job and a key to have a hosted loop")
        worker = await self._create(image, job=info.job, key=f"worker/{agent.id}", replay=True, **options)
        token = skipped_by_replay.set(True)  # a start that failed may come again with other files
        try:
            client = (resources.files(__name__) / "dsec_agent.py").read_bytes()
            await worker.files.write(f"{CLIENT_DIRECTORY}/dsec_agent.py", client, user="0")
            for path, content in (files or {}).items():
                await worker.files.write(path, content, user="0")
        finally:
            skipped_by_replay.reset(token)
        root = (await worker.info()).root
        search_path = ((root.config.env if root else {}) | dict(options.get("env") or {})).get("PYTHONPATH")
        command.env = _VARIABLES | {"PYTHONPATH": ":".join(filter(None, (search_path, CLIENT_DIRECTORY)))}
        rollout = rollouts.Rollout(id=agent.id, worker=worker.id, job=info.job, key=info.key, program=command)
        await connection.ask(subjects.rollouts(connection.project, "start"), rollout, wire.Empty)
        return agent.id

    @opening
    async def attach(self, job: str) -> AsyncTrainer:
        """Become the job's trainer. An earlier one gets `Superseded`, and what it left open comes to this one."""
        trainer = AsyncTrainer(self._connection, job)
        await trainer._attach()
        return trainer


class Rollouts(Blocking[AsyncRollouts]):
    start = blocking(AsyncRollouts.start)
    attach = blocking_as(Trainer, AsyncRollouts.attach)
