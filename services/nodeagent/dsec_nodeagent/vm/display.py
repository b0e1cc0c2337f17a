"""A full VM's screen, keyboard and mouse, through QEMU's monitor."""

import asyncio
import os
import struct
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any

from dsec_nodeagent.keeper.operation import Operation
from dsec_nodeagent.vm import keys
from dsec_nodeagent.vm.machine import Machine
from dsec_schemas.errors import InvalidRequest
from dsec_schemas.fields import MIB
from dsec_schemas.operations import Screen

PACE = 0.01
"""Between two events. A keyboard's buffer holds a few, and the guest must empty it."""
MAX_PNG = 64 * MIB
_AXIS = 0x7FFF
_PNG_SIZE = struct.Struct(">16xII")


class Display:
    """Each call to QEMU is made within `running`, which waits out a pause."""

    def __init__(self, machine: Machine, running: Callable[[], AbstractAsyncContextManager[None]]) -> None:
        self._machine, self._running = machine, running
        self._turn = asyncio.Lock()
        self._position = (0, 0)

    async def run(self, op: Operation, action: Screen) -> None:
        op.started = True
        op.changes.announce()
        async with self._turn:
            if action.kind == "screenshot":
                op.print(0, await self._screenshot())
                return
            strokes = _strokes(action)
            if action.x is not None or action.y is not None or action.kind == "move":
                await self._move(action.x, action.y)
            for stroke in strokes:
                if op.cancelled:
                    return
                if action.kind != "up":
                    await self._send(*(_event(name, down=True) for name in stroke))
                if action.kind != "down":
                    await self._send(*(_event(name, down=False) for name in reversed(stroke)))

    async def _call(self, command: str, arguments: dict[str, Any] | None = None) -> Any:
        async with self._running():
            return await self._machine.qmp.call(command, arguments)

    async def _send(self, *events: dict[str, Any]) -> None:
        await self._call("input-send-event", {"events": events})
        await asyncio.sleep(PACE)

    async def _screenshot(self) -> bytes:
        await self._call("screendump", {"filename": self._machine.screenshot_path, "format": "png"})
        fd = self._machine.screenshot
        picture = os.pread(fd, min(os.fstat(fd).st_size, MAX_PNG), 0)
        os.ftruncate(fd, 0)
        return picture

    async def _move(self, x: int | None, y: int | None) -> None:
        width, height = _PNG_SIZE.unpack_from(await self._screenshot())
        if x is None or y is None or not (0 <= x < width and 0 <= y < height):
            raise InvalidRequest(f"({x}, {y}) is not on the screen, which is {width} by {height}")
        if any(mouse["current"] and mouse["absolute"] for mouse in await self._call("query-mice")):
            kind, values = "abs", ((2 * x + 1) * _AXIS // (2 * width), (2 * y + 1) * _AXIS // (2 * height))
        else:  # the guest drives no tablet, and a PS/2 mouse knows only distances
            kind, values = "rel", (x - self._position[0], y - self._position[1])
        self._position = x, y
        await self._send(*({"type": kind, "data": {"axis": "xy"[n], "value": values[n]}} for n in (0, 1)))


def _strokes(action: Screen) -> list[list[str]]:
    """What goes down together, and then up. A button's name starts with a colon."""
    match action.kind:
        case "type":
            return keys.typed(action.text or "")
        case "move":
            return []
        case "scroll":
            return [[":wheel-down" if action.count > 0 else ":wheel-up"]] * abs(action.count)
    if action.count < 1:
        raise InvalidRequest(f"count: {action.kind} needs 1 or more (got {action.count})")
    by_key = action.kind == "press" or (action.kind != "click" and action.text is not None)
    return [keys.chord(action.text or "") if by_key else [f":{action.button}"]] * action.count


def _event(name: str, *, down: bool) -> dict[str, Any]:
    if name.startswith(":"):
        return {"type": "btn", "data": {"down": down, "button": name[1:]}}
    return {"type": "key", "data": {"down": down, "key": {"type": "qcode", "data": name}}}
