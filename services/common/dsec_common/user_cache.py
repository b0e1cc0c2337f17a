"""Where things that are built once are kept for all of a user's clusters."""

import os
import pwd
from pathlib import Path


def directory() -> Path:
    """Under `sudo`, the environment may name another user's cache, which is then not used."""
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    if not (base.is_absolute() and base.is_dir() and base.stat().st_uid == os.geteuid()):
        base = Path(pwd.getpwuid(os.geteuid()).pw_dir) / ".cache"
    (base / "dsec").mkdir(parents=True, exist_ok=True)
    return base / "dsec"
