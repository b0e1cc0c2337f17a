"""What a template says beyond its files: its size, a command to start, and one that tells when it is ready.

An image carries these in its variables, so they follow it into snapshots and forks.
"""

import asyncio
import base64
import contextlib
import time
from typing import Any

from pydantic import Field

from dsec import InvalidRequest
from dsec_gateway.e2b.boxes import Box
from dsec_gateway.e2b.messages import Body
from dsec_schemas import wire
from dsec_schemas.fields import MIB
from dsec_schemas.images import ImageConfig

CPU, MEMORY, START, READY = (f"DSEC_TEMPLATE_{name}" for name in ("CPU", "MEMORY_MB", "START", "READY"))
READY_WITHIN = 50.0
"""Seconds. The SDKs wait 60 for a create."""


class Size(Body):
    cpu_count: int | None = Field(None, ge=1)
    memory_mb: int | None = Field(None, ge=8, alias="memoryMB")

    def limits(self) -> dict[str, Any]:
        given = {"cpu": self.cpu_count, "memory": self.memory_mb and self.memory_mb * MIB}
        return {name: value for name, value in given.items() if value}


def variables(size: Size, start: str | None, ready: str | None) -> dict[str, str]:
    commands = {
        name: base64.b64encode(text.encode()).decode() for name, text in ((START, start), (READY, ready)) if text
    }
    return commands | {name: str(value) for name, value in ((CPU, size.cpu_count), (MEMORY, size.memory_mb)) if value}


def size_of(config: ImageConfig) -> Size:
    return wire.build(Size, cpu_count=config.env.get(CPU), memory_mb=config.env.get(MEMORY))


def _command(config: ImageConfig, name: str) -> str:
    with contextlib.suppress(ValueError):
        return base64.b64decode(config.env.get(name, "")).decode()
    raise InvalidRequest(f"the template's variable {name} is not a command in base64")


async def start(box: Box, config: ImageConfig) -> bool:
    """Whether there was anything to do."""
    command, ready = _command(config, START), _command(config, READY)
    if command:
        await box.sandbox.spawn(command, cwd=box.directory, login=True, timeout=None, stdin=b"", max_output=MIB)
    deadline, pause = time.monotonic() + READY_WITHIN, 0.01
    while ready:
        if (result := await box.sandbox.run(ready, cwd=box.directory, login=True, timeout=READY_WITHIN)).ok:
            break
        if time.monotonic() > deadline:
            raise InvalidRequest(f"the template's ready command failed for {READY_WITHIN:g} s: {result.stderr[-500:]}")
        await asyncio.sleep(pause := min(2 * pause, 0.5))
    return bool(command or ready)
