"""From one of Inspect's configs to a sandbox that is ready."""

import asyncio
import hashlib
import os
import time
from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from dsec.integrations import shared
from dsec.integrations.inspect_ai import compose
from dsec.sandbox import AsyncSandbox
from dsec_schemas.errors import InvalidRequest
from dsec_schemas.images import ImageConfig

LABELS = {"tool": "inspect"}
_KEEP_ALIVE = ["tail", "-f", "/dev/null"]

images = shared.Once[tuple[str, ImageConfig]]()


def service_of(config: BaseModel | str | None, metadata: Mapping[str, Any]) -> tuple[str, compose.Service]:
    """Without a compose file, it is the one that Inspect would write for Docker."""
    if isinstance(config, BaseModel):
        return compose.parse(config.model_dump(by_alias=True, exclude_none=True), Path.cwd(), os.environ)
    if config is None:
        return "default", compose.Service(image="python", command=_KEEP_ALIVE, network_mode="none")
    if (path := Path(config).absolute()).suffix.lower() in (".yaml", ".yml"):
        named = {f"SAMPLE_METADATA_{key.replace(' ', '_').upper()}": str(value) for key, value in metadata.items()}
        return compose.read(path, ChainMap(named, os.environ))
    build = compose.Build(context=str(path.parent), dockerfile=path.name)
    return "default", compose.Service(build=build, command=_KEEP_ALIVE, network_mode="none")


async def image_of(service: compose.Service) -> tuple[str, ImageConfig]:
    """Samples that need the same image share one build."""
    client, build, network = shared.client(), service.build, (service.dsec or compose.Extension()).build_network
    recipe = build.model_dump_json() if build else service.image or ""

    async def provide() -> tuple[str, ImageConfig]:
        if not build:
            return await shared.look_up(recipe)
        context = Path(build.context)
        tag = f"inspect/{shared.as_name(context.name)}:{hashlib.sha256(recipe.encode()).hexdigest()[:12]}"
        built = await client.images.build(
            context,
            tag,
            dockerfile=context / build.dockerfile if build.dockerfile else None,
            args={name: value or "" for name, value in build.args.items()},
            target=build.target,
            cache=not build.no_cache,
            network=network,
        )
        return f"{tag}@{built.digest}", built.config

    return await images.get((client, recipe, *network), provide)


async def create(task_name: str, service: compose.Service) -> AsyncSandbox:
    image, config = await image_of(service)
    ours = {"job": shared.as_name(task_name), "idle_timeout": shared.IDLE_TIMEOUT, "labels": LABELS}
    options = shared.merged(ours, service.options())
    entrypoint, command = (config.entrypoint, config.cmd) if service.entrypoint is None else (service.entrypoint, [])
    sandbox = await shared.client().create(image, **options)
    try:
        await shared.start_main(sandbox, [*entrypoint, *(command if service.command is None else service.command)])
        if service.healthcheck and service.healthcheck.argv:
            await _until_healthy(sandbox, service.healthcheck)
    except BaseException:
        await asyncio.shield(sandbox.stop())
        raise
    return sandbox


async def _until_healthy(sandbox: AsyncSandbox, check: compose.Healthcheck) -> None:
    """It has as long as Docker would give it, but is asked more often."""
    allowed = check.start_period + (check.interval or 30) * (check.retries or 3)
    deadline, pause = time.monotonic() + allowed, 0.02
    while not (result := await sandbox.run(check.argv, timeout=check.timeout or 30, merge_stderr=True)).ok:
        if time.monotonic() > deadline:
            raise InvalidRequest(f"the healthcheck still fails after {allowed:g} s: {result.stdout[-1000:]}")
        await asyncio.sleep(pause := min(pause * 1.5, 1))
