"""Which kinds of VM this host can run."""

from dsec_schemas.sandboxes import Backend


def backends() -> list[Backend]:
    return []
