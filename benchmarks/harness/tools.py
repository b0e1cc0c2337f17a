"""Running the tools that dsec has adapters for, in tests and benchmarks."""

import sys
from pathlib import Path

_NOWHERE = "http://127.0.0.1:1"

OFFLINE = {
    "HARBOR_TELEMETRY": "off",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MSWEA_SILENT_STARTUP": "1",
    "http_proxy": _NOWHERE,
    "https_proxy": _NOWHERE,
    "no_proxy": "127.0.0.1,localhost",
}
"""No telemetry and no price lists; and whatever else they might try fails on loopback."""


def harbor_programs() -> Path | None:
    """The directory with `harbor` and its `python`, as `make test` installs them."""
    places = (Path(sys.prefix) / "bin", Path(sys.prefix) / "harbor/bin")
    return next((place for place in places if (place / "harbor").exists()), None)
