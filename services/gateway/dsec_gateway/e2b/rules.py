"""E2B's network settings as our rules, which can only allow."""

from collections.abc import Sequence
from typing import Any

from pydantic import Field

from dsec_gateway.e2b.lacking import lacking
from dsec_gateway.e2b.messages import Body
from dsec_schemas.network import PUBLIC

_EVERYTHING = {"0.0.0.0/0", "*"}
_ALL_IPV6 = "::/0"
"""A sandbox has no IPv6 route anyway."""


class Network(Body):
    allow_out: list[str] | None = None
    deny_out: list[str] | None = None
    allow_internet_access: bool | None = Field(None, alias="allow_internet_access")
    rules: Any = None
    egress_proxy: Any = None
    dns_servers: Any = None


def rules(network: Network, default: Sequence[str]) -> list[str]:
    """Never more than was asked for: a denial that we cannot express is an error."""
    if network.rules or network.egress_proxy or network.dns_servers:
        raise lacking("request transforms, egress proxy or choice of DNS servers")
    allowed = [PUBLIC if rule in _EVERYTHING else rule for rule in network.allow_out or () if rule != _ALL_IPV6]
    denied = set(network.deny_out or ()) - {_ALL_IPV6}
    if network.allow_internet_access is False or denied & _EVERYTHING:
        return allowed
    rest = [PUBLIC] if network.allow_internet_access else default
    if denied and rest:
        raise lacking("rules that deny single addresses; deny all traffic, and list what is allowed")
    return list(dict.fromkeys([*allowed, *rest]))
