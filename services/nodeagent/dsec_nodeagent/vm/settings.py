"""What an operator can set for VMs, as `DSEC_VM_*` variables of `dsec up`."""

from pathlib import Path

from pydantic_settings import BaseSettings, SettingsConfigDict


class VmSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="DSEC_VM_")

    templates: bool = True
    """If not, every guest boots, into memory of its own."""
    dax: bool = True
    """If not, layers are virtio-blk disks, which each guest caches for itself."""
    agent_timeout: float = 180
    """Seconds for which an operation waits for the agent in a guest that boots from its own disk."""
    merge_project: str | None = None
    """The one project whose guests' equal pages the host may merge, if it runs KSM."""
    kernel: Path | None = None
    """A Debian package of the cloud kernel, in place of the one that would be downloaded."""
