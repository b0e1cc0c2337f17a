"""Finding a nats-server that is fit to be one of several."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

OLDEST = (2, 10, 27)
"""Debian 13's, which the fault tests run on. After a partition, 2.9.10 loses messages that it has acknowledged."""
NEED = "nats-server {}.{}.{} or newer, for several servers".format(*OLDEST)


def _is_recent(program: str) -> bool:
    try:
        said = subprocess.run([program, "--version"], capture_output=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return False
    found = re.search(rb"(\d+)\.(\d+)\.(\d+)", said)
    return bool(found and tuple(map(int, found.groups())) >= OLDEST)


def recent(search_path: str) -> str | None:
    """The host's own, or else the one that scripts/nats-install has put in this Python environment."""
    candidates = (shutil.which("nats-server", path=search_path), str(Path(sys.prefix, "libexec/nats-server")))
    return next((program for program in candidates if program and _is_recent(program)), None)


def remedy() -> str:
    return (
        "an older one can lose acknowledged messages after a partition; put a newer one on PATH, or on Debian 12 run "
        f"`make nats VENV={sys.prefix}` in the source tree"
    )
