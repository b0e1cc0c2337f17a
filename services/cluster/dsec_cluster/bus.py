"""The bus's address, credentials and configuration."""

import json
import random
import secrets
import socket
from pathlib import Path

from dsec_cluster import ClusterError
from dsec_cluster.state import State, write_private
from dsec_common.settings import SERVICE_USER
from dsec_schemas import subjects, wire
from dsec_schemas.errors import InvalidRequest
from dsec_schemas.home import ACCESS_FILE, Access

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


def _token(path: Path) -> str:
    """A home keeps its token, so that clients need no new one after a restart."""
    try:
        return wire.decode(Access, path.read_bytes()).token
    except (FileNotFoundError, InvalidRequest):
        return f"{subjects.DEFAULT_PROJECT}.{secrets.token_hex(24)}"


def configure(state: State, config: Path) -> str:
    """Write the server's configuration and the clients' access file. Returns the services' password."""
    access = Access(url=state.url, token=_token(state.home / ACCESS_FILE))
    password = secrets.token_hex(24)
    users = [
        {"user": SERVICE_USER, "password": password},
        {
            "user": access.project,
            "password": access.token,
            "permissions": subjects.client_rights(access.project),
        },
    ]
    settings = {
        "server_name": state.name,
        "listen": f"127.0.0.1:{state.port}",
        "authorization": {"users": users, "timeout": 10},
    }
    config.touch(0o600)
    config.write_text(json.dumps(settings, indent=1))
    write_private(state.home / ACCESS_FILE, access.model_dump_json())
    return password
