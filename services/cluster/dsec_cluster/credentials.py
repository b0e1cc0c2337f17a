"""Who may connect to the bus, and with which rights."""

import json
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dsec_cluster import ClusterError
from dsec_cluster.state import State, make_directory, write_private
from dsec_common.authority import SECRET_FILE, Authority
from dsec_schemas.errors import InfrastructureError
from dsec_schemas.home import ACCESS_FILE, Access
from dsec_schemas.projects import FIRST_TOKEN, Table


@dataclass
class Credentials:
    server: dict[str, Any]
    """Entries for nats-server's configuration."""
    control: str
    """The login of the control services."""
    node: str
    """The login of a node's services, which cannot ask for tokens."""


def _authority(home: Path) -> Authority:
    try:
        return Authority(home)
    except InfrastructureError as error:
        raise ClusterError(str(error)) from None
    except (ValueError, KeyError, TypeError) as error:
        raise ClusterError(f"cannot read {home / SECRET_FILE} ({error!r}); restore it from a backup") from None


def account(home: Path) -> str:
    """The name of the directory, under JetStream's, that holds the streams."""
    return _authority(home).account.public


def make_secret(home: Path) -> None:
    """A home keeps its secret, so that tokens and joined nodes outlive a restart."""
    if not (path := home / SECRET_FILE).exists():
        if any(home.glob("nats*/jetstream/A*")):
            raise ClusterError(f"{path} is missing, and the stored events belong to it; restore it from a backup")
        make_directory(path.parent)
        write_private(path, json.dumps({"v": 1, "secret": secrets.token_hex(32)}))


def prepare(state: State) -> Credentials:
    """Also writes the clients' access file."""
    make_secret(state.home)
    authority = _authority(state.home)
    token = authority.token(Table().tokens[FIRST_TOKEN])
    access = Access(url=state.url, token=token, ca=state.ca, http_url=state.http_url)
    write_private(state.home / ACCESS_FILE, access.model_dump_json())
    server = {
        "operator": authority.operator_jwt(),
        "system_account": authority.system.public,
        # No token is valid until the projects service says so. A server keeps what it has been told since.
        "resolver_preload": {
            authority.system.public: authority.system_jwt(),
            authority.account.public: authority.account_jwt([], -1),
        },
        "max_control_line": 8192,  # a login holds the token
        "authorization": {"timeout": 10},
    }
    return Credentials(server, authority.service(), authority.node())
