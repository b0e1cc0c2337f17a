"""A service's settings. `dsec up` passes them as `DSEC_*` variables."""

from pathlib import Path

from pydantic import Field, NonNegativeInt, PositiveFloat
from pydantic_settings import BaseSettings, SettingsConfigDict

from dsec_schemas.fields import GIB, Size


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="DSEC_")

    home: Path
    url: str
    """One server of the bus, or several with commas between."""
    ca: str | None = None
    """What signed the certificates of `tls://` servers: PEM text, or the path of a PEM file."""
    service_password: str = ""
    """The JWT that it logs in with."""
    store: str
    """The layer store: a directory or a URL."""
    stream_replicas: int = 1
    """How many of the bus's servers keep each stream."""
    replicated: bool = False
    """Whether other processes of this service may be running."""
    node: str = "n0"
    node_labels: dict[str, str] = {}
    cgroups: dict[str, Path] = {}
    """The cluster's own empty cgroup in each hierarchy. "unified" is the v2 one and is always there;
    "memory", "cpu" and "pids" are there if the host has them on v1, and are otherwise enabled in "unified"."""
    max_sandboxes: int | None = None
    """The most that this node holds. By default its memory and process ids decide."""
    node_memory: Size | None = None
    """For all its sandboxes together. By default nine tenths of the host's."""
    reclaim_after: float = 30
    """Seconds of idleness after which a sandbox's memory goes to swap, if there is any. 0 turns that off."""
    trajectory_size: Size | None = None
    """For all trajectories; past it the oldest steps go. By default a quarter of the free disk, up to 50 GiB."""
    history: PositiveFloat = 7 * 86400
    """Seconds for which the event log is kept."""
    history_size: Size = 4 * GIB
    """Past this the log is trimmed sooner."""
    ended_seconds: float = Field(3600, ge=30, le=86400)
    """For which the record of an ended sandbox is kept. A caller may still be asking for its create's outcome."""
    ended_keys: NonNegativeInt = 500_000
    """The most records of ended sandboxes that are kept for their keys' sake."""
    node_timeout: float = 30
    """Seconds of silence after which a node's sandboxes are lost."""

    @property
    def node_dir(self) -> Path:
        """Root's alone, and emptied whenever the cluster starts or stops."""
        return self.home / "run" / self.node

    @property
    def layer_dir(self) -> Path:
        return self.node_dir / "layers"
