"""Asking this node's imagefs for a sandbox's layers."""

import asyncio
import os
import time

from nats.aio.client import Client

from dsec_common import bus
from dsec_common.settings import Settings
from dsec_schemas import subjects, wire
from dsec_schemas.errors import Error
from dsec_schemas.images import Mount
from dsec_schemas.nodes import OVERFLOW, stack_of

MOUNT_TIMEOUT = 300.0
OUT_OF_REACH_FOR, MAX_OUT_OF_REACH = 30.0, 256


async def mount(settings: Settings, nats: Client, layers: list[str]) -> None:
    directory = settings.layer_dir
    if all(os.path.ismount(f"{directory}/{digest}") for digest in layers):
        return
    deadline = time.monotonic() + MOUNT_TIMEOUT
    while True:
        try:
            await bus.ask(nats, subjects.node_images(settings.node, "mount"), Mount(layers=layers), wire.Empty)
            return
        except bus.Unanswered:
            if time.monotonic() > deadline:
                raise
            await asyncio.sleep(0.1)


class Reach:
    """An overflow node's store may be a partial copy of the cluster's. It takes only work that it can serve."""

    def __init__(self, settings: Settings, nats: Client) -> None:
        self._subject, self._nats = subjects.node_images(settings.node, "reach"), nats
        self._checks = OVERFLOW in settings.node_labels
        self._lacking: dict[int, float] = {}

    async def lack(self, layers: list[str]) -> str | None:
        if self._checks:
            try:
                await bus.ask(self._nats, self._subject, Mount(layers=layers), wire.Empty, 5)
            except Error as error:
                self._lacking[stack_of(layers)] = time.monotonic() + OUT_OF_REACH_FOR
                return str(error)
        return None

    def lacking(self) -> list[int]:
        now = time.monotonic()
        self._lacking = {stack: until for stack, until in self._lacking.items() if now < until}
        return list(self._lacking)[-MAX_OUT_OF_REACH:]
