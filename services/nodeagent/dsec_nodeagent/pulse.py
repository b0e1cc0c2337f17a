"""When a node sends its heartbeat: at each interval, and sooner once much has changed beside the room it last gave.

Placement counts its own orders until a heartbeat does. So a node with room to spare has nothing urgent to say, and the
heartbeats of a large cluster do not grow with its rate of creations.
"""

import asyncio

from dsec_common.changes import Changes
from dsec_schemas.nodes import HEARTBEAT_INTERVAL

GAP = 0.05


class Pulse:
    def __init__(self) -> None:
        self._changes, self._slack = Changes(), 0

    def sent(self, room: int) -> None:
        self._slack = room // 4

    def note(self, sandboxes: int) -> None:
        """So many have been ordered, or have started or ended."""
        self._slack -= max(1, sandboxes)
        if self._slack < 0:
            self._changes.announce()

    def hurry(self) -> None:
        self._slack = 0
        self.note(1)

    async def due(self) -> None:
        if await self._changes.until(lambda: self._slack < 0, HEARTBEAT_INTERVAL):
            await asyncio.sleep(GAP)
