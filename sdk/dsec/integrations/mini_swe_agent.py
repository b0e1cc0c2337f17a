"""mini-swe-agent's environment. Run as a program, this is its SWE-bench batch runner on that environment."""

import asyncio
import os
from typing import Any

from minisweagent.environments.docker import DockerEnvironment, DockerEnvironmentConfig
from pydantic import ConfigDict, Field, field_serializer

from dsec.blocking import wait
from dsec.integrations import shared
from dsec.integrations.background import stop_with
from dsec.sandbox import Sandbox
from dsec_schemas.errors import BY_KIND, InvalidRequest
from dsec_schemas.sandboxes import LONGEST

CLASS = "dsec.integrations.mini_swe_agent.DsecEnvironment"


class DsecEnvironmentConfig(DockerEnvironmentConfig):
    model_config = ConfigDict(extra="forbid")

    image: str = "python"
    cwd: str = ""
    """By default the image's."""
    sandbox: dict[str, Any] = {}
    """Options of `Client.create`."""
    timeout: int = Field(30, gt=0, le=LONGEST)
    """Checked here, or else the model would be told that each of its commands failed."""

    @field_serializer("sandbox")
    def _without_secrets(self, options: dict[str, Any]) -> dict[str, Any]:
        """mini-swe-agent saves its config with each trajectory."""
        return {name: value for name, value in options.items() if name != "secrets"}


class DsecEnvironment(DockerEnvironment):
    """Takes the Docker environment's settings, and keeps its way of submitting."""

    def __init__(self, *, config_class: type = DsecEnvironmentConfig, **kwargs: Any) -> None:
        super().__init__(config_class=config_class, **kwargs)

    def _start_container(self) -> None:
        if unknown := [word for word in self.config.run_args if word != "--rm"]:
            raise InvalidRequest(f"run_args {unknown} are Docker's; put options of `create` under `sandbox` instead")
        wait(self._start())

    async def _start(self) -> None:
        config = self.config
        forwarded = {name: os.environ[name] for name in config.forward_env if name in os.environ.keys() - config.env}
        options = {"cwd": config.cwd or None, "idle_timeout": shared.IDLE_TIMEOUT}
        options = shared.merged(options | {"env": config.env, "secrets": forwarded}, config.sandbox)
        sandbox = await shared.client().create(await shared.reference(config.image), **options)
        self.sandbox, self._keep = Sandbox(sandbox), stop_with(self, sandbox, asyncio.get_running_loop())

    def execute(self, action: dict[str, Any], cwd: str = "", *, timeout: int | None = None) -> dict[str, Any]:
        argv, timeout = [*self.config.interpreter, action.get("command", "")], timeout or self.config.timeout
        try:
            result = self.sandbox.run(argv, cwd=cwd or None, timeout=timeout, merge_stderr=True)
        except InvalidRequest as error:  # such as a NUL in the model's command
            return _failure("", type(error).__name__, str(error))
        if result.status == "timeout":
            return _failure(result.stdout, "TimeoutExpired", f"Command timed out after {timeout} seconds")
        output = {"output": result.stdout, "returncode": result.exit_code, "exception_info": ""}
        self._check_finished(output)
        return output

    def cleanup(self) -> None:
        self._keep()
        self.sandbox.stop()

    def __del__(self) -> None:
        """`stop_with` does this, also at exit."""


def _failure(output: str, kind: str, message: str) -> dict[str, Any]:
    return {
        "output": output,
        "returncode": -1,
        "exception_info": f"An error occurred while executing the command: {message}",
        "extra": {"exception_type": kind, "exception": message},
    }


class _Watched:
    """The runner's progress display, which alone is told how a task ended."""

    def __init__(self, progress: Any) -> None:
        self._progress, self.failed = progress, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._progress, name)

    def on_instance_end(self, instance_id: str, exit_status: str | None) -> None:
        self.failed = exit_status in BY_KIND
        self._progress.on_instance_end(instance_id, exit_status)


def main() -> None:
    """The runner gives a task's image only to its built-in environments, so we put it in each task's settings."""
    from minisweagent.run.benchmarks import swebench

    process = swebench.process_instance

    def process_here(instance: dict[str, Any], output: Any, config: dict[str, Any], progress: Any) -> None:
        given = config.get("environment", {})
        names = {"job": shared.as_name(output.resolve().name), "labels": {"instance": str(instance["instance_id"])}}
        options, watched = shared.merged(names, given.get("sandbox", {})), _Watched(progress)
        ours = {"environment_class": CLASS, "image": swebench.get_swebench_docker_image_name(instance)}
        process(instance, output, config | {"environment": given | ours | {"sandbox": options}}, watched)
        if watched.failed:  # its empty patch would be scored as unsolved, and the next run would skip the task
            swebench.remove_from_preds_file(output / "preds.json", instance["instance_id"])

    swebench.process_instance = process_here
    swebench.app()


if __name__ == "__main__":
    main()
