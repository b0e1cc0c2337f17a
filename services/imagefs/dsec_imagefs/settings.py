"""What an operator can set for imagefs, as `DSEC_*` variables of `dsec up`."""

from pathlib import Path

from pydantic import Field

from dsec_common.settings import Settings
from dsec_schemas.fields import GIB, Size


class ImageSettings(Settings):
    cache_size: Size = Field(default=20 * GIB, ge=0)
    max_layer_size: Size = Field(default=64 * GIB, gt=0, le=4096 * GIB)
    store_timeout: float = Field(default=15, gt=0)
    """Seconds for which a read of the store is retried."""
    lost_catalog_event: int = Field(default=0, ge=0)
    """gc goes on although events of the catalog up to this one are damaged."""

    @property
    def cache_dir(self) -> Path:
        return self.home / "cache" / self.node

    @property
    def image_dir(self) -> Path:
        """The FUSE mount. Each mounted layer is the file `image_dir / digest`, which a VM can use as a disk."""
        return self.node_dir / "images"
