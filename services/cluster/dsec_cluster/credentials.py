"""Who may connect to the bus, and with which rights."""

import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dsec_cluster.state import State, write_private
from dsec_common.settings import SERVICE_USER
from dsec_schemas import subjects, wire
from dsec_schemas.errors import InvalidRequest
from dsec_schemas.home import ACCESS_FILE, Access


@dataclass
class Credentials:
    server: dict[str, Any]
    """Entries for nats-server's configuration."""
    environment: dict[str, str]
    """Variables for the services."""


def _token(path: Path) -> str:
    """A home keeps its token, so that clients need no new one after a restart."""
    try:
        return wire.decode(Access, path.read_bytes()).token
    except (FileNotFoundError, InvalidRequest):
        return f"{subjects.DEFAULT_PROJECT}.{secrets.token_hex(24)}"


def prepare(state: State) -> Credentials:
    """Also writes the clients' access file."""
    access = Access(url=state.url, token=_token(state.home / ACCESS_FILE))
    password = secrets.token_hex(24)
    users = [
        {"user": SERVICE_USER, "password": password},
        {"user": access.project, "password": access.token, "permissions": subjects.client_rights(access.project)},
    ]
    write_private(state.home / ACCESS_FILE, access.model_dump_json())
    return Credentials({"authorization": {"users": users, "timeout": 10}}, {"DSEC_SERVICE_PASSWORD": password})
