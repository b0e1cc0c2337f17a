"""What a home records about its cluster: enough to show it, and to clear it away after any crash.

The supervisor imports this module, so it uses the standard library alone.
"""

import dataclasses
import fcntl
import json
import os
import struct
from dataclasses import dataclass, field
from pathlib import Path

from dsec_cluster import ClusterError

FORMAT = 1
STATE_FILE = "cluster.json"
LOCK_FILE = "supervisor.lock"
_FLOCK = struct.Struct("hhqqi4x")


@dataclass
class Options:
    nodes: int
    store: str
    max_sandboxes: int | None
    swap: int | None = None


@dataclass
class Service:
    name: str
    node: str | None = None
    pid: int | None = None
    ready: bool = False
    restarts: int = 0

    @property
    def label(self) -> str:
        return f"{self.name}-{self.node}" if self.node else self.name


@dataclass
class State:
    home: Path
    name: str
    port: int
    options: Options
    cgroups: dict[str, str] = field(default_factory=dict)
    """The cluster's top cgroup in each hierarchy; empty once the cluster has been cleared away."""
    services: list[Service] = field(default_factory=list)

    @property
    def url(self) -> str:
        return f"nats://127.0.0.1:{self.port}"

    @property
    def nodes(self) -> list[str]:
        return [f"n{number}" for number in range(self.options.nodes)]

    @property
    def run_dir(self) -> Path:
        return self.home / "run"

    @property
    def at_home(self) -> bool:
        """False once the home has been deleted, moved or copied."""
        return name_of(self.home) == self.name

    def log(self, label: str) -> Path:
        return self.home / "logs" / f"{label}.log"

    def save(self) -> None:
        record = {"v": FORMAT, **dataclasses.asdict(self)}
        del record["home"]
        if self.at_home:
            write_private(self.home / STATE_FILE, json.dumps(record, indent=1))

    @classmethod
    def load(cls, home: Path) -> "State | None":
        path = home / STATE_FILE
        try:
            record = json.loads(path.read_bytes())
            if record["v"] != FORMAT:
                raise ValueError(f"it has format {record['v']}, and this version reads {FORMAT}")
            services = [Service(**service) for service in record["services"]]
            options = Options(**record["options"])
            state = cls(home, record["name"], record["port"], options, record["cgroups"], services)
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError) as error:
            raise ClusterError(f"cannot read {path} ({error}); delete it and try again") from None
        return state if state.at_home else None  # a copy of a home has no power over the original's cluster


def name_of(home: Path) -> str:
    """The cluster's name, from its lock file's inode: no other file gets that while the supervisor lives."""
    try:
        lock = (home / LOCK_FILE).stat()
    except FileNotFoundError:
        return ""
    return f"dsec-{lock.st_dev:x}-{lock.st_ino:x}"


def invoker() -> tuple[int, int]:
    """The user and group of whoever typed the command, under sudo too."""
    return int(os.environ.get("SUDO_UID", os.getuid())), int(os.environ.get("SUDO_GID", os.getgid()))


def open_private(path: Path, flags: int) -> int:
    """Open or create a file that the invoker alone can read."""
    fd = os.open(path, flags | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    os.fchown(fd, *invoker())
    return fd


def write_private(path: Path, text: str) -> None:
    """Replace a file in one step, so that a reader never sees half of it."""
    draft = path.with_name(f".{path.name}.new")
    with open(open_private(draft, os.O_WRONLY | os.O_TRUNC), "w", encoding="utf-8") as file:
        file.write(text)
    draft.replace(path)


def make_directory(path: Path, mode: int = 0o700) -> None:
    """Make a directory and its missing parents, for the invoker."""
    if not path.is_dir():
        make_directory(path.parent, 0o755)
        path.mkdir(mode, exist_ok=True)
        os.chown(path, *invoker())


def become_supervisor(home: Path) -> None:
    """Hold the home until this process ends. A POSIX lock names its holder, and no child inherits it."""
    try:
        fcntl.lockf(open_private(home / LOCK_FILE, os.O_RDWR), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ClusterError(f"a cluster is already running in {home}") from None


def supervisor_pid(home: Path) -> int | None:
    """Who holds the home: None for nobody, and 0 for a process in another pid namespace."""
    try:
        with open(home / LOCK_FILE, "rb") as file:
            answer = fcntl.fcntl(file, fcntl.F_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
    except FileNotFoundError:
        return None
    kind, *_, pid = _FLOCK.unpack(answer)
    return None if kind == fcntl.F_UNLCK else int(pid)
