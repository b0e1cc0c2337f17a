"""Which processes make up a host's part of a cluster, and the command line and environment of each."""

import functools
import json
import os
import sys
from pathlib import Path

from dsec_cluster import ClusterError, cgroups, server_program
from dsec_cluster.state import Service, State

NATS = "nats"
LOGIN = "DSEC_SERVICE_PASSWORD"
CONTROL = ("lifecycle", "placement", "projects", "rollouts", "gateway")
SEARCH_PATH = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/local/sbin", "/usr/sbin", "/sbin"])


def services(state: State) -> list[Service]:
    servers = [Service(NATS, replica=number) for number in range(len(state.servers))]
    control = [Service(name, replica=number) for name in CONTROL for number in range(state.options.replicas)]
    return servers + control + [Service(name, node) for node in state.nodes for name in ("imagefs", "nodeagent")]


def python(module: str) -> list[str]:
    return [sys.executable, "-P", "-m", module]


def config_file(state: State, number: int, storing: bool = True) -> Path:
    return state.run_dir / f"nats{number or ''}{'' if storing else '-without-streams'}.conf"


def data_dir(state: State, number: int) -> Path:
    """A server in a cluster deletes streams that the cluster does not know, so it never sees a lone server's."""
    return state.home / "nats" / (f"server{number}" if state.servers[number].route_port else "")


@functools.cache
def _for_several() -> str:
    if program := server_program.recent(SEARCH_PATH):
        return program
    raise ClusterError(f"this host lacks {server_program.NEED}: {server_program.remedy()}")


def server_command(state: State, number: int, storing: bool) -> list[str]:
    store = ["--store_dir", str(data_dir(state, number))] if storing else []
    program = _for_several() if state.servers[number].route_port else "nats-server"
    return [program, "--config", str(config_file(state, number, storing)), *store]


def variables_file(state: State, service: Service) -> Path:
    """What is for one service alone, such as its login."""
    return state.run_dir / f"{service.label}.json"


def login_file(state: State) -> Path:
    """A node's login."""
    return state.run_dir / "login"


def environment(state: State, node: str | None) -> dict[str, str]:
    """A service's settings, over any other `DSEC_*` that this process inherited."""
    settings = {
        "PATH": SEARCH_PATH,
        "DSEC_HOME": str(state.home),
        "DSEC_URL": state.url,
        "DSEC_STORE": state.store,
        "DSEC_STREAM_REPLICAS": str(state.stream_replicas),
        "DSEC_REPLICATED": json.dumps(bool(state.options.peers) or state.options.replicas > 1),
        "DSEC_CGROUPS": json.dumps({key: f"{top}/{cgroups.SANDBOXES}" for key, top in state.cgroups.items()}),
    }
    if state.ca:
        settings["DSEC_CA"] = state.ca
    if node:
        settings["DSEC_NODE"] = node
    if state.options.labels:
        settings["DSEC_NODE_LABELS"] = json.dumps(state.options.labels)
    if state.options.max_sandboxes is not None:
        settings["DSEC_MAX_SANDBOXES"] = str(state.options.max_sandboxes)
    # nats-server's heap is so small that by default, with messages of 1 MiB, collecting it takes most of its time.
    return {LOGIN: "", "GOGC": "300", **os.environ, **settings}
