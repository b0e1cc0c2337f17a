"""The sandbox's life, and all that is not a session."""

import asyncio
import io
import logging
from typing import Any

from swerex import exceptions
from swerex.deployment.abstract import AbstractDeployment
from swerex.deployment.hooks.abstract import CombinedDeploymentHook, DeploymentHook
from swerex.runtime import abstract as rex

from dsec.integrations import shared
from dsec.integrations.background import on_sdk_loop, stop_with
from dsec.integrations.swe_rex.session import Session, check, text
from dsec.sandbox import AsyncSandbox
from dsec_schemas.errors import Error


class DsecRuntime(rex.AbstractRuntime):
    def __init__(self, sandbox: AsyncSandbox, logger: logging.Logger) -> None:
        self.sandbox, self.logger = sandbox, logger
        self._sessions: dict[str, Session] = {}

    @on_sdk_loop
    async def is_alive(self, *, timeout: float | None = None) -> rex.IsAliveResponse:
        try:
            async with asyncio.timeout(timeout):
                info = await self.sandbox.info()
        except (Error, TimeoutError) as error:
            return rex.IsAliveResponse(is_alive=False, message=str(error) or "the cluster did not answer in time")
        return rex.IsAliveResponse(is_alive=not info.ending, message=info.detail or info.ending or "")

    def _session(self, name: str) -> Session:
        if name not in self._sessions:
            raise exceptions.SessionDoesNotExistError(f"session {name!r} does not exist")
        return self._sessions[name]

    @on_sdk_loop
    async def create_session(self, request: rex.CreateBashSessionRequest) -> rex.CreateBashSessionResponse:
        if request.session in self._sessions:
            raise exceptions.SessionExistsError(f"session {request.session} already exists")
        session = self._sessions[request.session] = Session(self.sandbox, await self.sandbox.shell())
        return rex.CreateBashSessionResponse(output=await session.start(request))

    @on_sdk_loop
    async def run_in_session(self, action: rex.Action) -> rex.BashObservation:
        return await self._session(action.session).run(action)

    @on_sdk_loop
    async def close_session(self, request: rex.CloseBashSessionRequest) -> rex.CloseBashSessionResponse:
        await self._session(request.session).close()
        del self._sessions[request.session]
        return rex.CloseBashSessionResponse()

    @on_sdk_loop
    async def execute(self, command: rex.Command) -> rex.CommandResponse:
        words = [command.command] if isinstance(command.command, str) else command.command
        result = await self.sandbox.run(
            ["/bin/sh", "-c", *words] if command.shell else words,  # as `subprocess.run` has it
            timeout=command.timeout,
            env=command.env,
            cwd=command.cwd,
            merge_stderr=command.merge_output_streams,
        )
        if result.status == "timeout":
            raise exceptions.CommandTimeoutError(f"Timeout ({command.timeout}s) exceeded while running command")
        stdout, stderr = text(result.stdout_bytes), text(result.stderr_bytes)
        if command.check:
            check(command, result.exit_code, stdout + stderr)
        return rex.CommandResponse(stdout=stdout, stderr=stderr, exit_code=result.exit_code)

    @on_sdk_loop
    async def read_file(self, request: rex.ReadFileRequest) -> rex.ReadFileResponse:
        data = io.BytesIO(await self.sandbox.files.read(request.path))
        return rex.ReadFileResponse(content=io.TextIOWrapper(data, request.encoding or "utf-8", request.errors).read())

    @on_sdk_loop
    async def write_file(self, request: rex.WriteFileRequest) -> rex.WriteFileResponse:
        await self.sandbox.files.write(request.path, request.content)
        return rex.WriteFileResponse()

    @on_sdk_loop
    async def upload(self, request: rex.UploadRequest) -> rex.UploadResponse:
        await self.sandbox.files.upload(request.source_path, request.target_path)
        return rex.UploadResponse()

    @on_sdk_loop
    async def close(self) -> rex.CloseResponse:
        while self._sessions:
            await self._sessions.popitem()[1].close()
        return rex.CloseResponse()


class DsecDeployment(AbstractDeployment):
    """`options` are those of `Client.create`."""

    def __init__(self, image: str = "python", *, logger: logging.Logger | None = None, **options: Any) -> None:
        self.logger = logger or logging.getLogger("rex-deploy")
        self._image, self._options = image, options
        options.setdefault("idle_timeout", shared.IDLE_TIMEOUT)
        self._hooks = CombinedDeploymentHook()
        self._runtime: DsecRuntime | None = None

    def add_hook(self, hook: DeploymentHook) -> None:
        self._hooks.add_hook(hook)

    @property
    def runtime(self) -> DsecRuntime:
        if not self._runtime:
            raise exceptions.DeploymentNotStartedError()
        return self._runtime

    async def is_alive(self, *, timeout: float | None = None) -> rex.IsAliveResponse:
        return await self.runtime.is_alive(timeout=timeout)

    async def start(self) -> None:
        if not self._runtime:
            self._hooks.on_custom_step("Starting the sandbox")
            await self._start()

    @on_sdk_loop
    async def _start(self) -> None:
        sandbox = await shared.client().create(await shared.reference(self._image), **self._options)
        self._runtime = DsecRuntime(sandbox, self.logger)
        self._keep = stop_with(self._runtime, sandbox, asyncio.get_running_loop())

    @on_sdk_loop
    async def stop(self) -> None:
        if self._runtime:
            await self._runtime.sandbox.stop()
            self._keep()
            self._runtime = None

    def __del__(self) -> None:
        """`stop_with` does this, also at exit."""
