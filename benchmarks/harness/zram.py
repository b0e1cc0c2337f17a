"""Swap in compressed memory, on a device of our own."""

import contextlib
import subprocess
from collections.abc import Iterator
from pathlib import Path

CONTROL = Path("/sys/class/zram-control")


@contextlib.contextmanager
def zram_swap(size: int) -> Iterator[str]:
    """It goes before any swap that the host has. Gives the name of its compression."""
    with contextlib.ExitStack() as stack:
        number = int((CONTROL / "hot_add").read_text())
        stack.callback((CONTROL / "hot_remove").write_text, str(number))
        settings, device = Path(f"/sys/block/zram{number}"), f"/dev/zram{number}"
        (settings / "disksize").write_text(str(size))
        subprocess.run(["mkswap", device], check=True, stdout=subprocess.DEVNULL)
        subprocess.run(["swapon", "--priority", "32767", device], check=True)
        stack.callback(subprocess.run, ["swapoff", device], check=True)
        yield (settings / "comp_algorithm").read_text().partition("[")[2].partition("]")[0]
