"""Which processes make up a cluster, and the command line and environment of each."""

import json
import os
import sys

from dsec_cluster import cgroups
from dsec_cluster.state import Service, State

NATS = "nats"
NATS_CONFIG = "nats.conf"
SEARCH_PATH = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/local/sbin", "/usr/sbin", "/sbin"])


def services(state: State) -> list[Service]:
    shared = [Service(name) for name in (NATS, "lifecycle", "placement", "projects", "rollouts", "gateway")]
    return shared + [Service(name, node) for node in state.nodes for name in ("imagefs", "nodeagent")]


def python(module: str) -> list[str]:
    return [sys.executable, "-P", "-m", module]


def command(state: State, service: Service) -> list[str]:
    if service.name != NATS:
        return python(f"dsec_{service.name}")
    config, data = state.run_dir / NATS_CONFIG, state.home / "nats"
    return ["nats-server", "--config", str(config), "--jetstream", "--store_dir", str(data)]


def environment(state: State, node: str | None) -> dict[str, str]:
    """A service's settings, over what this process inherited: the password and any other `DSEC_*`."""
    settings = {
        "PATH": SEARCH_PATH,
        "DSEC_HOME": str(state.home),
        "DSEC_URL": state.url,
        "DSEC_STORE": state.options.store,
        "DSEC_CGROUPS": json.dumps({key: f"{top}/{cgroups.SANDBOXES}" for key, top in state.cgroups.items()}),
    }
    if node:
        settings["DSEC_NODE"] = node
    if state.options.max_sandboxes is not None:
        settings["DSEC_MAX_SANDBOXES"] = str(state.options.max_sandboxes)
    return {"DSEC_SERVICE_PASSWORD": "", **os.environ, **settings}
