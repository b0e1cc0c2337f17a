"""Swap in compressed memory, on a device that is added for the run, or the unused one that `BENCH_ZRAM` names."""

import contextlib
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

CONTROL = Path("/sys/class/zram-control")


class Unavailable(Exception):
    pass


@contextlib.contextmanager
def _device() -> Iterator[Path]:
    """Its directory in /sys."""
    if name := os.environ.get("BENCH_ZRAM"):
        settings = Path("/sys/block", Path(name).name)
        if not (settings / "initstate").exists() or int((settings / "initstate").read_text()):
            raise Unavailable(f"{name} is not an unused zram device")
        try:
            yield settings
        finally:
            (settings / "reset").write_text("1")
        return
    try:
        number = int((CONTROL / "hot_add").read_text())
    except OSError as error:
        raise Unavailable(f"cannot add a device ({error}); BENCH_ZRAM may name an unused one") from None
    try:
        yield Path(f"/sys/block/zram{number}")
    finally:
        (CONTROL / "hot_remove").write_text(str(number))


@contextlib.contextmanager
def zram_swap(size: int) -> Iterator[str]:
    """It goes before any swap that the host has. Gives the name of its compression."""
    with _device() as settings:
        device = f"/dev/{settings.name}"
        (settings / "disksize").write_text(str(size))
        subprocess.run(["mkswap", device], check=True, stdout=subprocess.DEVNULL)
        subprocess.run(["swapon", "--priority", "32767", device], check=True)
        try:
            yield (settings / "comp_algorithm").read_text().partition("[")[2].partition("]")[0]
        finally:
            subprocess.run(["swapoff", device], check=True)
