"""Image names from callers. The SDK would import a source with the gateway's network, files and registry logins."""

from dsec import InvalidRequest
from dsec_schemas.images import SOURCES


def image_name(given: str) -> str:
    """A name that only the caller's project can answer for."""
    name = given.strip().removesuffix(":default")  # E2B's word for `latest`
    if name.lower().startswith(SOURCES):
        raise InvalidRequest(f"the gateway imports no image; run `dsec image add {name[:200]} NAME`, and use NAME")
    return name
