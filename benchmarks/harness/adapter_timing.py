"""`python -m benchmarks.harness.adapter_timing TOOL COUNT` prints an adapter's times, and the SDK's, as JSON.

It is a program because Harbor may have a Python of its own. The two take turns in one sandbox, so they meet the
same noise.
"""

import asyncio
import json
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

import dsec
from benchmarks.systems import COMMAND, expect

Run = Callable[[], Any]
Pairs = AsyncIterator[tuple[str, Run, Run]]
"""A name, the adapter's call, and the SDK's."""

ARGV = ["bash", "-c", COMMAND]


async def inspect() -> Pairs:
    from dsec.integrations.inspect_ai import DsecSandboxEnvironment

    (environment,) = (await DsecSandboxEnvironment.sample_init("bench", None, {})).values()
    yield "Inspect AI", lambda: environment.exec(ARGV), lambda: environment.sandbox.run(ARGV)
    await environment.sandbox.stop()


async def harbor() -> Pairs:
    from harbor.models.task.config import EnvironmentConfig
    from harbor.models.trial.paths import TrialPaths

    from dsec.integrations.harbor import DsecEnvironment

    with tempfile.TemporaryDirectory() as directory:
        paths, config = TrialPaths(Path(directory, "trial")), EnvironmentConfig(docker_image="python")
        environment = DsecEnvironment(Path(directory), "bench", "bench", paths, config, public=[])
        await environment.start(force_build=False)
        yield "Harbor", lambda: environment.exec(COMMAND), lambda: environment.sandbox.run(COMMAND)
        await environment.stop(delete=True)


async def swe_rex() -> Pairs:
    """Against the sync SDK, which like the adapter can be called from any event loop, or none."""
    from swerex.runtime.abstract import BashAction, Command, CreateBashSessionRequest

    from dsec.integrations.swe_rex import DsecDeployment

    await (deployment := DsecDeployment()).start()
    runtime, sandbox = deployment.runtime, dsec.Sandbox(deployment.runtime.sandbox)
    yield "SWE-ReX", lambda: runtime.execute(Command(command=ARGV)), lambda: sandbox.run(ARGV)
    await runtime.create_session(CreateBashSessionRequest())
    shell, action = sandbox.shell(), BashAction(command=COMMAND)
    yield "SWE-ReX, in a session", lambda: runtime.run_in_session(action), lambda: shell.run(COMMAND)
    await deployment.stop()


async def mini_swe_agent() -> Pairs:
    from dsec.integrations.mini_swe_agent import DsecEnvironment

    environment = DsecEnvironment(interpreter=ARGV[:2])
    yield "mini-swe-agent", lambda: environment.execute({"command": COMMAND}), lambda: environment.sandbox.run(ARGV)
    environment.cleanup()


TOOLS = {tool.__name__: tool for tool in (inspect, harbor, swe_rex, mini_swe_agent)}


async def _timed(run: Run) -> float:
    start = time.perf_counter()
    if isinstance(answer := run(), Awaitable):
        answer = await answer
    seconds = time.perf_counter() - start
    output = answer["output"] if isinstance(answer, dict) else getattr(answer, "output", None) or answer.stdout
    expect(output.encode())
    return seconds


async def _samples(tool: str, count: int) -> dict[str, list[tuple[float, float]]]:
    return {
        name: [(await _timed(adapter), await _timed(sdk)) for _ in range(count)]
        async for name, adapter, sdk in TOOLS[tool]()
    }


if __name__ == "__main__":
    print(json.dumps(asyncio.run(_samples(sys.argv[1], int(sys.argv[2])))))
