"""Inspect's interface, and the exceptions by which it tells a model's mistake from a broken sample."""

import asyncio
import contextlib
import errno
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentLimits as Limits,
    SandboxTimeoutError,
    SandboxUserUnsupportedError,
)
from pydantic import BaseModel

from dsec.integrations import shared
from dsec.integrations.inspect_ai import starting
from dsec.sandbox import AsyncSandbox
from dsec_schemas.errors import FileDenied, InvalidRequest, QuotaExceeded
from dsec_schemas.fields import MIB, new_id

Config = BaseModel | str | None

_INLINE = 128 * 1024
"""Characters of arguments that fit in a request however they are escaped. More go in a file."""


@contextlib.contextmanager
def _as_inspect_expects(path: str) -> Iterator[None]:
    try:
        yield
    except FileDenied as error:
        raise PermissionError(errno.EACCES, str(error), path) from None
    except InvalidRequest as error:
        if str(error).endswith(("Is a directory", "not a regular file")):
            raise IsADirectoryError(errno.EISDIR, str(error), path) from None
        if "NUL character" in str(error):
            raise ValueError("embedded null byte") from None
        if "the sandbox has no user" in str(error):
            raise SandboxUserUnsupportedError(str(error)) from None
        raise


class DsecSandboxEnvironment(SandboxEnvironment):
    def __init__(self, sandbox: AsyncSandbox) -> None:
        super().__init__()
        self.sandbox = sandbox

    @classmethod
    def config_files(cls) -> list[str]:
        return ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile"]

    @classmethod
    async def task_init(cls, task_name: str, config: Config) -> None:
        """Build now, so that a mistake stops the task once. A file that reads sample metadata has to wait."""
        if not (
            isinstance(config, str) and Path(config).is_file() and b"SAMPLE_METADATA_" in Path(config).read_bytes()
        ):
            await starting.image_of(starting.service_of(config, {})[1])

    @classmethod
    async def task_cleanup(cls, task_name: str, config: Config, cleanup: bool) -> None:
        starting.images.forget()  # the files may have changed by the next eval

    @classmethod
    async def sample_init(cls, task_name: str, config: Config, metadata: dict[str, Any]) -> dict[str, Any]:
        name, service = starting.service_of(config, metadata)
        return {name: cls(await starting.create(task_name, service))}

    @classmethod
    async def sample_cleanup(
        cls, task_name: str, config: Config, environments: dict[str, Any], interrupted: bool
    ) -> None:
        for environment in environments.values():
            await asyncio.shield(environment.as_type(cls).sandbox.stop())

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        client = shared.client()
        sandboxes = [await client.attach(id)] if id else await client.list(labels=starting.LABELS)
        await asyncio.gather(*(sandbox.stop() for sandbox in sandboxes))

    def default_polling_interval(self) -> float:
        return 0.2

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        command = ["dsec", "shell", *(["--user", user] if user else []), self.sandbox.id]
        return SandboxConnection(type="dsec", command=shlex.join(command), container=self.sandbox.id)

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        limit = Limits.MAX_EXEC_OUTPUT_SIZE
        with _as_inspect_expects(cmd[0] if cmd else ""):
            result = await self.sandbox.run(
                cmd if sum(map(len, cmd)) <= _INLINE else await self._through_a_file(cmd, user or None),
                stdin=input,
                cwd=cwd or None,
                env=env,
                user=user or None,
                timeout=timeout or None,
                max_output=min(2 * limit, 256 * MIB),  # Inspect wants the end, which is half of what is kept
            )
        stdout, stderr = (data[-limit:].decode(errors="replace") for data in (result.stdout_bytes, result.stderr_bytes))
        if result.status == "timeout":
            message = f"Command timed out after {timeout} seconds"
            raise SandboxTimeoutError(message, truncated_output=stdout + stderr or None, reason="command")
        if result.exit_code == 126 and stderr.startswith("dsec: ") and stderr.endswith("Permission denied\n"):
            raise PermissionError(errno.EACCES, stderr.removeprefix("dsec: ").strip(), cmd[0])
        return ExecResult(success=result.ok, returncode=result.exit_code, stdout=stdout, stderr=stderr)

    async def _through_a_file(self, cmd: list[str], user: str | None) -> list[str]:
        if any("\0" in word for word in cmd):
            raise ValueError("embedded null byte")
        path = f"/dev/shm/dsec-{new_id()}"
        await self.sandbox.files.write(path, f'/bin/rm -f "$0"\nexec {shlex.join(cmd)}\n', mode=0o600, user=user)
        return ["/bin/sh", path]

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        with _as_inspect_expects(file):
            await self.sandbox.files.write(file, contents, user=user)

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        try:
            with _as_inspect_expects(file):
                data = await self.sandbox.files.read(file, user=user, max_size=Limits.MAX_READ_FILE_SIZE)
        except QuotaExceeded as error:
            if "max_size" not in str(error):
                raise
            raise OutputLimitExceededError(Limits.MAX_READ_FILE_SIZE_STR, None) from None
        return data.decode() if text else data
