"""The bus's address and configuration."""

import json
import random
import socket
from pathlib import Path

from dsec_cluster import ClusterError, credentials
from dsec_cluster.state import State

PORTS = range(14222, 30000)
"""Below the ephemeral range, so that no outgoing connection takes the port while nats-server restarts."""


def free_port(preferred: int | None) -> int:
    for port in filter(None, [preferred, *random.sample(PORTS, 100)]):
        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port
    raise ClusterError("found no free port on 127.0.0.1; is the loopback interface up?")


def configure(state: State, config: Path) -> dict[str, str]:
    """Write the server's configuration. Returns the variables that let the services connect."""
    granted = credentials.prepare(state)
    settings = {"server_name": state.name, "listen": f"127.0.0.1:{state.port}", **granted.server}
    config.touch(0o600)
    config.write_text(json.dumps(settings, indent=1))
    return granted.environment
