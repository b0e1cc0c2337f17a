"""Where a host's servers listen, and what others call them."""

import errno
import ipaddress
import random
import re
import socket
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import urlsplit

from dsec_cluster import ClusterError
from dsec_cluster.state import Options, Server

LOOPBACK = "127.0.0.1"
USUAL_PORT = 4222
ROUTE_OFFSET = 2000
"""A server takes routes from other hosts on its client port plus this."""
HTTP_OFFSET = 4200
"""The gateway's port, likewise."""
PORTS = range(14222, 30000)
"""Below the ephemeral range, so that no outgoing connection takes the port while nats-server restarts."""


class Address(NamedTuple):
    host: str
    port: int | None = None

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{host}:{self.port}" if self.port else host

    @property
    def ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        try:
            return ipaddress.ip_address(self.host)
        except ValueError:
            return None

    @property
    def is_loopback(self) -> bool:
        return self.ip.is_loopback if self.ip else self.host == "localhost"

    def or_port(self, port: int) -> "Address":
        return Address(self.host, self.port or port)


def parse(text: str) -> Address:
    """HOST or HOST:PORT, with or without the bus's scheme."""
    text = text.strip()
    if (bare := Address(text.lower())).ip:
        return bare
    try:
        parts = urlsplit(text if "://" in text else f"//{text}")
        address = Address(parts.hostname or "", parts.port)
        named = address.ip or re.fullmatch(r"[a-z0-9_][a-z0-9_.-]{0,252}", address.host)
        extra = parts.path.strip("/") or parts.query or parts.fragment or "@" in parts.netloc
        if named and not extra and address.port != 0 and parts.scheme in ("", "nats", "tls"):
            return address
    except ValueError:
        pass
    raise ClusterError(f"{text!r} is not an address; write HOST or HOST:PORT, as in 10.0.0.5:{USUAL_PORT}")


def parse_list(text: str) -> list[Address]:
    return list(dict.fromkeys(parse(item).or_port(USUAL_PORT) for item in text.strip(", ").split(",")))


def url(addresses: list[Address], tls: bool) -> str:
    return ",".join(f"{'tls' if tls else 'nats'}://{address}" for address in addresses)


def listening(options: Options) -> Address:
    return parse(options.listen or LOOPBACK)


def advertised(options: Options) -> str:
    """The name by which others reach this host."""
    if options.advertise:
        if (address := parse(options.advertise)).port:
            raise ClusterError("--advertise takes a name or an address, without a port")
        return address.host
    address = listening(options)
    return socket.gethostname().lower() if address.ip and address.ip.is_unspecified else address.host


def _is_free(address: Address) -> bool:
    try:
        family, _, _, _, where = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)[0]
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(where)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise ClusterError(f"cannot listen on {address} ({error.strerror}); is it this host's, and up?") from None
        return False
    return True


def _claim(host: str, port: int) -> int:
    if port > 65535 or not _is_free(Address(host, port)):
        raise ClusterError(f"cannot listen on {Address(host, port)}: it is not free; choose another port")
    return port


def _choose(host: str, preferred: int | None, candidates: Iterator[int]) -> int:
    if preferred and _is_free(Address(host, preferred)):
        return preferred
    if port := next((port for port in candidates if _is_free(Address(host, port))), None):
        return port
    raise ClusterError(f"found no free port on {host}")


def plan(options: Options, previous: list[Server]) -> list[Server]:
    """This host's servers. Ports that nobody chose stay what they were, so that clients need no new address."""
    address = listening(options)
    host = address.host
    if options.peers:
        port = _claim(host, address.port or USUAL_PORT)
        own = Address(advertised(options), port)
        peers = parse_list(options.peers)
        if len(peers) != 3 or own not in peers:
            raise ClusterError(f"--peers lists the three control hosts, this one among them, which is {own}")
        return [Server(re.sub(r"\W", "-", f"dsec-{own}"), host, port, _claim(host, port + ROUTE_OFFSET))]
    first = address.port or (None if address.is_loopback else USUAL_PORT)
    kept = {server.port for server in previous}
    candidates = (port for port in random.sample(PORTS, 200) if port not in kept)
    servers = []
    for number in range(options.servers):
        before = previous[number].port if number < len(previous) else None
        port = _claim(host, first + number) if first else _choose(host, before, candidates)
        route_port = _choose(LOOPBACK, None, candidates) if options.servers > 1 else None
        servers.append(Server(f"dsec-{number}", host, port, route_port))
    return servers


def of_gateway(options: Options, servers: list[Server], previous_url: str | None) -> Address:
    """Where the gateway's replicas listen, all on one port."""
    own = listening(options)
    host, port = parse(options.http) if options.http else Address(own.host)
    if port or own.port or not own.is_loopback:
        return Address(host, _claim(host, port or servers[0].port + HTTP_OFFSET))
    taken = {port for server in servers for port in (server.port, server.route_port)}
    before = urlsplit(previous_url or "").port
    candidates = (port for port in random.sample(PORTS, 100) if port not in taken)
    return Address(host, _choose(host, None if before in taken else before, candidates))


def of_bus(options: Options, servers: list[Server]) -> list[Address]:
    """Every server of the cluster, as its clients call them."""
    if options.peers:
        return parse_list(options.peers)
    return [Address(advertised(options), server.port) for server in servers]
