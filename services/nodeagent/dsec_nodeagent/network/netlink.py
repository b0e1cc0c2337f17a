"""The kernel's routing table, in the calling thread's network namespace."""

import os
import socket
import struct
from ipaddress import IPv4Address, IPv6Address

_NEW_ROUTE, _GET_ROUTE, _ERROR = 24, 26, 2
_REQUEST, _ACKNOWLEDGE, _CREATE = 0x1, 0x4, 0x400
_DESTINATION, _DEVICE = 1, 4
_MAIN_TABLE, _STATIC, _LINK_SCOPE, _UNICAST = 254, 4, 253, 1


def _ask(kind: int, flags: int, route: tuple[int, ...], attribute: int, value: bytes) -> bytes:
    body = struct.pack("8BIHH", *route, 0, 4 + len(value), attribute) + value
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.send(struct.pack("IHHII", 16 + len(body), kind, _REQUEST | flags, 0, 0) + body)
        answer = kernel.recv(8192)
    answered, code = struct.unpack_from("4xH10xi", answer)
    if answered == _ERROR and code:
        raise OSError(-code, f"routing: {os.strerror(-code)}")
    return answer[16:]


def add_default_route(device: str) -> None:
    route = (socket.AF_INET, 0, 0, 0, _MAIN_TABLE, _STATIC, _LINK_SCOPE, _UNICAST)
    _ask(_NEW_ROUTE, _ACKNOWLEDGE | _CREATE, route, _DEVICE, struct.pack("I", socket.if_nametoindex(device)))


def is_elsewhere(address: IPv4Address | IPv6Address) -> bool:
    """Whether it is another machine's. Raises `OSError` if no route leads there. Sends nothing."""
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    return _ask(_GET_ROUTE, 0, (family, address.max_prefixlen, *[0] * 6), _DESTINATION, address.packed)[7] == _UNICAST
