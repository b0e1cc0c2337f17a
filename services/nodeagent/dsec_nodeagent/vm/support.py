"""Which kinds of VM this host can run."""

from dsec_common import virtualization
from dsec_schemas.sandboxes import Backend


def backends() -> list[Backend]:
    return ["microvm", "vm"] if virtualization.accelerator() else []
