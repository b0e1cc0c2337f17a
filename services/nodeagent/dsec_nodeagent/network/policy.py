"""What a list of rules allows. These are pure decisions: looking names up and connecting are the caller's part."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_network

from dsec_nodeagent.network.settings import NetworkSettings
from dsec_schemas.errors import InvalidRequest
from dsec_schemas.network import PUBLIC, PYPI, Addresses, Domain, Hiding, Service, parse

Address = IPv4Address | IPv6Address
Place = Domain | Addresses

_GLOBAL_V6 = ip_network("2000::/3")
_SPECIAL = [
    ip_network(text)
    for text in ("192.0.0.0/24", "192.88.99.0/24", "168.63.129.16/32", "2001::/23", "2002::/16", "3fff::/20")
]
"""What some versions of Python call global: clouds' metadata services, and tunnels to IPv4 addresses."""

NO_RULE = "no rule allows it"
CLOSED = "the node, the bus and addresses that are not public are closed, unless the operator opens them"
WITHHELD = "the rules hide part of PyPI, so only the mirror may be used"


def is_public(address: Address) -> bool:
    ordinary = address.is_global and not address.is_multicast and (address.version == 4 or address in _GLOBAL_V6)
    return ordinary and not any(address in special for special in _SPECIAL)


@dataclass(frozen=True)
class Target:
    """Where a connection is to go."""

    name: str | None
    """What the sandbox looked up, unless it gave the address itself."""
    address: Address | None
    """None until the name has been resolved."""
    port: int | None
    """None for a look-up."""

    def within(self, places: Iterable[Place]) -> bool:
        return any(
            (None in (place.port, self.port) or place.port == self.port)
            and (
                bool(self.name and place.covers(self.name))
                if isinstance(place, Domain)
                else bool(self.address and self.address in place.range)
            )
            for place in places
        )


class Policy:
    def __init__(self, rules: Sequence[str], settings: NetworkSettings) -> None:
        self.rules = frozenset(map(parse, rules))
        hidings = [rule for rule in self.rules if isinstance(rule, Hiding)]
        names = {rule.name for rule in self.rules if isinstance(rule, Service)} | ({PYPI} if hidings else set())
        known = settings.services
        if unknown := names - {PUBLIC, *known}:
            raise InvalidRequest(
                f"network: there is no service {min(unknown)!r}; this node has {', '.join(sorted(known))} and "
                f"{PUBLIC}. A host whose name has no dot needs a port"
            )
        services = [known[name] for name in sorted(names - {PUBLIC})]
        hosts = [host for service in services for host in service.hosts]
        self._public, self._closed = PUBLIC in names, settings.network_closed
        self._allowed = [*hosts, *(rule for rule in self.rules if isinstance(rule, Domain | Addresses))]
        # Below a wildcard, a stranger may choose what a name resolves to.
        exact = [host for host in hosts if not (isinstance(host, Domain) and host.name.startswith("*"))]
        self._opened = [*exact, *settings.network_open]
        self.env = {name: value for service in services for name, value in service.env.items()}
        self.withheld = settings.pypi_hosts if hidings else []
        self.mirror = None
        """What the PyPI mirror hides, if it may be reached."""
        if PYPI in names:
            packages = frozenset(name for hiding in hidings for name in hiding.packages)
            self.mirror = Hiding(packages, min((hiding.before for hiding in hidings if hiding.before), default=None))

    def widens(self, other: "Policy") -> bool:
        return self.rules >= other.rules and self.withheld == other.withheld and other.mirror in (None, self.mirror)

    def refusal(self, target: Target, *, ours: bool = False) -> str | None:
        """Why not, or None. `ours` says that the address is the node's or the bus's.

        Ask before resolving a name, so that no refused one is looked up, and again with each of its addresses.
        """
        asked = Target(target.name, None, target.port) if target.name else target
        if target.port is None:
            ports = {place.port for place in self._allowed if asked.within([place])} | (
                {None} if self._public else set()
            )
            if ports and all(Target(target.name, None, port).within(self.withheld) for port in ports):
                return WITHHELD
        elif target.within(self.withheld):
            return WITHHELD
        named = asked.within(self._allowed)
        if not (named or self._public):
            return NO_RULE
        closed = ours or target.within(self._closed) or (target.address and not is_public(target.address))
        # A range opens neither the node nor the bus.
        opened = (p for p in self._opened if not (ours and isinstance(p, Addresses) and p.range.num_addresses > 1))
        return CLOSED if closed and not (named and target.within(opened)) else None
