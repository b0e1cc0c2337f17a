"""`DSEC_HOME`, and the file in it that tells clients where the local cluster is."""

import os
import pwd
from pathlib import Path

from dsec_schemas.wire import Message

ACCESS_FILE = "access.json"


class Access(Message):
    """A client's address and credential."""

    url: str
    token: str
    ca: str | None = None
    http_url: str | None = None


def home() -> Path:
    if chosen := os.environ.get("DSEC_HOME"):
        return Path(chosen).expanduser().absolute()
    invoker = os.environ.get("SUDO_UID") if os.geteuid() == 0 else None
    base = Path(pwd.getpwuid(int(invoker)).pw_dir) if invoker else Path.home()
    return base / ".local/share/dsec"
