"""Load grows in steps, and stops well before the host runs out of anything."""

import shutil
import time
from pathlib import Path

from dsec.loadgen.guard import Overload as Overload, host_usage, next_step

MIN_DISK = 2 * 2**30


def ramp(target: int) -> list[int]:
    """The load generator's steps, ending at `target`."""
    steps, step = [], 0
    while (step := next_step(step)) < target:
        steps.append(step)
    return [*steps, target]


class Guard:
    def __init__(self, disk: Path) -> None:
        self.disk = disk
        self._next = 0.0

    def check(self) -> None:
        """Raise `Overload` near any limit. Cheap enough to call before every operation."""
        if time.monotonic() < self._next:
            return
        for usage in host_usage():
            usage.check()
        if (free := shutil.disk_usage(self.disk).free) < MIN_DISK:
            raise Overload(f"disk: {free:,} bytes left in {self.disk}")
        self._next = time.monotonic() + 0.1
