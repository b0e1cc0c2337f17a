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

FORMAT = 2
STATE_FILE = "cluster.json"
LOCK_FILE = "supervisor.lock"
CA_FILE = "ca.pem"
KEYS_DIR = "keys"
_FLOCK = struct.Struct("hhqqi4x")


@dataclass
class Options:
    """What the user asked of `dsec up` or `dsec node join`."""

    nodes: int = 1
    name: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    store: str | None = None
    max_sandboxes: int | None = None
    swap: int | None = None
    servers: int = 1
    replicas: int = 1
    listen: str | None = None
    advertise: str | None = None
    peers: str | None = None
    tls: bool | None = None
    tls_cert: str | None = None
    tls_key: str | None = None
    tls_ca: str | None = None
    http: str | None = None
    metrics: str | None = None
    join: str | None = None
    """The address of the cluster that this host joins, having no server of its own."""


@dataclass
class Server:
    name: str
    """JetStream knows a peer by it, so it never changes."""
    host: str
    port: int
    route_port: int | None = None


@dataclass
class Service:
    name: str
    node: str | None = None
    replica: int = 0
    pid: int | None = None
    ready: bool = False
    restarts: int = 0
    metrics: str | None = None

    @property
    def label(self) -> str:
        suffix = self.node or self.replica
        return f"{self.name}-{suffix}" if suffix else self.name


@dataclass
class State:
    home: Path
    name: str
    options: Options
    url: str = ""
    """Every server of the bus, with commas between."""
    http_url: str | None = None
    ca: str | None = None
    """The file with the authority that the bus's clients trust."""
    store: str = ""
    stream_replicas: int = 1
    nodes: list[str] = field(default_factory=list)
    servers: list[Server] = field(default_factory=list)
    cgroups: dict[str, str] = field(default_factory=dict)
    """The cluster's top cgroup in each hierarchy; empty without a node, and once the cluster has been cleared away."""
    services: list[Service] = field(default_factory=list)

    @property
    def keys_dir(self) -> Path:
        return self.home / KEYS_DIR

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
            if (version := record.pop("v")) != FORMAT:
                remedy = "use the dsec that wrote it"
                raise ClusterError(f"{path} has format {version!r:.20}, and this dsec reads format {FORMAT}; {remedy}")
            record["services"] = [Service(**service) for service in record["services"]]
            record["servers"] = [Server(**server) for server in record["servers"]]
            record["options"] = Options(**record["options"])
            state = cls(home, **record)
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


def write_private(path: Path, text: str, mode: int = 0o600) -> None:
    """Replace a file in one step, so that a reader never sees half of it."""
    draft = path.with_name(f".{path.name}.new")
    with open(open_private(draft, os.O_WRONLY | os.O_TRUNC), "w", encoding="utf-8") as file:
        file.write(text)
        os.fchmod(file.fileno(), mode)
        if path.parent.name == KEYS_DIR:  # nothing else is missed after a power cut
            file.flush()
            os.fsync(file.fileno())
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
