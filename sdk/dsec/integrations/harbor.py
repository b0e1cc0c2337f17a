"""Harbor's environment: `harbor run --env dsec.integrations.harbor:DsecEnvironment`."""

import asyncio
from pathlib import Path
from typing import Any

from harbor.environments import definition
from harbor.environments.base import BaseEnvironment, ExecResult, SandboxBuildFailedError
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import NetworkMode, NetworkPolicy
from pydantic import Field

from dsec.integrations import shared
from dsec.sandbox import AsyncSandbox
from dsec_schemas.errors import InvalidRequest
from dsec_schemas.fields import MIB
from dsec_schemas.images import ImageConfig

_images = shared.Once[tuple[str, ImageConfig]]()


class DsecOptions(EnvironmentOptions):
    sandbox: dict[str, Any] = Field({}, description="Options of dsec's `create`. They override the task's.")
    public: list[str] = Field(["public"], description="The network rules of a phase whose network_mode is public.")
    build_network: list[str] = Field([*shared.BUILD_NETWORK], description="The network rules of a Dockerfile's RUN.")


class DsecEnvironment(BaseEnvironment):
    options_model = DsecOptions
    _sandbox: AsyncSandbox | None = None

    @staticmethod
    def type() -> str:
        return "dsec"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            dynamic_network_policy=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv4_cidrs=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True, fractional_cpus=True)

    @classmethod
    def preflight(cls, kwargs: dict[str, Any] | None = None) -> None:
        super().preflight(kwargs)
        shared.client()

    def _validate_definition(self) -> None:
        image = self.task_env_config.docker_image
        definition.require_agent_environment_definition(self.environment_dir, docker_image=image)
        if self._host_mounts:
            raise InvalidRequest("a dsec sandbox cannot mount this machine's directories; use an image or a layer")
        if "network" in self.options.sandbox:
            raise InvalidRequest("the task's network_mode sets the network; the option `public` narrows its default")

    @property
    def sandbox(self) -> AsyncSandbox:
        if not self._sandbox:
            raise InvalidRequest("the environment is not running")
        return self._sandbox

    async def _image(self, force_build: bool) -> tuple[str, ImageConfig]:
        client, directory, name = shared.client(), self.environment_dir, self.task_env_config.docker_image
        network = self.options.build_network

        async def build() -> tuple[str, ImageConfig]:
            tag = f"harbor/{shared.as_name(self.environment_name)}:{content}"
            try:
                built = await client.images.build(
                    directory, tag, cache=not force_build, network=network, on_output=self.logger.debug
                )
            except InvalidRequest as error:
                raise SandboxBuildFailedError(str(error)) from None
            return f"{tag}@{built.digest}", built.config

        if definition.should_use_prebuilt_docker_image(directory, docker_image=name, force_build=force_build):
            return await _images.get((client, name), lambda: shared.look_up(name))
        content = await asyncio.to_thread(lambda: self.environment_id)
        return await _images.get((client, directory, content, force_build, *network), build)

    def _rules(self, policy: NetworkPolicy) -> list[str]:
        return list(self.options.public if policy.network_mode == NetworkMode.PUBLIC else policy.allowed_hosts)

    async def start(self, force_build: bool) -> None:
        # Refused here, it fails one trial. In `_validate_definition` it would end the whole job.
        if (compose := self.environment_dir / definition.COMPOSE_FILE_NAME).exists():
            raise InvalidRequest(f"{compose}: a Harbor task on dsec has a Dockerfile or a docker_image, not services")
        image, config = await self._image(force_build)
        memory, disk = self._effective_memory_mb, self._effective_storage_mb
        options = {
            "cpu": self._effective_cpus,
            "memory": memory and memory * MIB,
            "disk": disk and disk * MIB,
            "cwd": self.task_env_config.workdir,
            "env": self._startup_env(),
            "network": self._rules(self.network_policy),
            "job": shared.as_name(self.trial_paths.trial_dir.parent.name),
            "labels": {"harbor.session": self.session_id},
            "idle_timeout": shared.IDLE_TIMEOUT,
            "trajectory": False,  # Harbor's agents get their API keys as variables of single commands
        }
        self._sandbox = await shared.client().create(image, **shared.merged(options, self.options.sandbox))
        await shared.start_main(self._sandbox, [*config.entrypoint, "sh", "-c", "sleep infinity"])
        await self.ensure_dirs(self._mount_targets(writable_only=True))
        await self._upload_environment_dir_after_start()

    async def stop(self, delete: bool) -> None:
        """Without `delete` it is paused, for `dsec shell` to look at."""
        if self._sandbox:
            await (self._sandbox.stop() if delete else self._sandbox.pause())
            self._sandbox = None

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        await self.sandbox.set_network(self._rules(network_policy))

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        result = await self.sandbox.run(
            command,
            cwd=cwd or None,
            env=self._merge_env(env),
            user=self._resolve_user(user),
            timeout=timeout_sec or None,
        )
        if result.status == "timeout":
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds")  # as Harbor's Docker environment does
        return ExecResult(stdout=result.stdout, stderr=result.stderr, return_code=result.exit_code)

    # As root, like `docker cp`: Harbor writes to /tests and /solution whatever the image's user.
    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await self.sandbox.files.upload(source_path, target_path, user="root")

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self.upload_file(source_dir, target_dir)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.sandbox.files.download(source_path, target_path, user="root")

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.download_file(source_dir, target_dir)
