"""Load grows in steps, and stops well before the host runs out of anything."""

import shutil
import time
from pathlib import Path

from dsec.loadgen.guard import Overload as Overload, host_usage

MIN_DISK = 2 * 2**30


def ramp(target: int) -> list[int]:
    """100, 500, 1,000, then a thousand more each time, ending at `target`."""
    return [step for step in (100, 500, *range(1000, target, 1000)) if step < target] + [target]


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
