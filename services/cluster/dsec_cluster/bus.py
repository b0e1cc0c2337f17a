"""The configuration of this host's NATS servers."""

import json
import secrets
from pathlib import Path
from typing import Any

from dsec_cluster import addresses, programs
from dsec_cluster.addresses import Address
from dsec_cluster.state import Server, State, write_private
from dsec_cluster.tls import Identity

ROUTE_PASSWORD = "route-password"
NO_LIMIT = 2**60
"""A server's default is a share of what was free when it started, which may be less than its streams hold."""


def route_password(keys_dir: Path) -> str:
    """A route sees every message, and a certificate of the operator's authority may be anybody's."""
    if not (path := keys_dir / ROUTE_PASSWORD).exists():
        write_private(path, secrets.token_hex(24))
    return path.read_text().strip()


def _cluster(state: State, server: Server) -> dict[str, Any]:
    if state.options.peers:
        own = Address(addresses.advertised(state.options), server.port)
        peers = [peer for peer in addresses.parse_list(state.options.peers) if peer != own]
        routes = [Address(host, (port or 0) + addresses.ROUTE_OFFSET) for host, port in peers]
        listen, known_as = server.host, own.host
    else:
        routes = [Address(addresses.LOOPBACK, other.route_port) for other in state.servers if other is not server]
        listen = known_as = addresses.LOOPBACK
    password = route_password(state.keys_dir)
    return {
        "name": "dsec",
        "listen": str(Address(listen, server.route_port)),
        "advertise": str(Address(known_as, server.route_port)),
        "no_advertise": True,  # clients are given every address
        "authorization": {"user": "route", "password": password, "timeout": 10},
        "routes": [f"nats-route://route:{password}@{route}" for route in routes],
    }


def configure(state: State, identity: Identity | None, authorization: dict[str, Any]) -> None:
    for number, server in enumerate(state.servers):
        settings = {"server_name": server.name, "listen": str(Address(server.host, server.port)), **authorization}
        accounts = programs.data_dir(state, number) / "accounts"
        settings["resolver"] = {"type": "full", "dir": str(accounts), "interval": "2s"}
        if server.route_port:
            settings["cluster"] = _cluster(state, server)
        if server.route_port or not Address(server.host).is_loopback:
            settings |= {"ping_interval": "2s", "ping_max": 2}  # a lost host closes no connection; see `sockets`
        if identity:
            settings["tls"] = tls = {"cert_file": identity.certificate, "key_file": identity.key, "timeout": 10}
            if state.options.peers:  # routes within a host stay on loopback
                settings["cluster"]["tls"] = tls | ({"ca_file": state.ca} if state.ca else {})
        for storing, more in ((False, {}), (True, {"jetstream": {"max_file_store": NO_LIMIT}})):
            text = json.dumps(settings | more, indent=1, ensure_ascii=False)
            write_private(programs.config_file(state, number, storing), text)
