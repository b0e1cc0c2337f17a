"""The little of IPv4, TCP, UDP and ICMP that the router reads and writes. A packet has no IP options."""

import struct

ICMP, TCP, UDP = 1, 6, 17
SYN, RST, ACK = 2, 4, 16
PING = 8
PORTS = struct.Struct("!HH")
HEADER = 20


def is_plain(packet: memoryview) -> bool:
    """IPv4, in one piece, and long enough for its protocol's header."""
    if len(packet) < HEADER + 8 or packet[0] != 0x45 or packet[6] & 0x3F or packet[7]:
        return False
    return packet[9] != TCP or len(packet) >= HEADER + 20


def _with_checksum(data: bytes, offset: int, before: bytes = b"") -> bytes:
    total = int.from_bytes(before + data + b"\0" * (len(data) % 2)) % 0xFFFF  # 2**16 is 1 in this ring
    return data[:offset] + (-total % 0xFFFF).to_bytes(2) + data[offset + 2 :]


def turn_around(packet: memoryview, source_port: int, destination_port: int) -> None:
    """Swap a TCP packet's addresses, which changes no checksum, and give it other ports."""
    packet[12:20] = bytes(packet[16:20]) + bytes(packet[12:16])
    change = sum(PORTS.unpack_from(packet, HEADER)) - source_port - destination_port
    PORTS.pack_into(packet, HEADER, source_port, destination_port)
    packet[36:38] = ((int.from_bytes(packet[36:38]) + change) % 0xFFFF).to_bytes(2)


def _answer(packet: bytes, protocol: int, body: bytes) -> bytes:
    header = struct.pack("!BxH4xBB2x4s4s", 0x45, HEADER + len(body), 64, protocol, packet[16:20], packet[12:16])
    return _with_checksum(header, 10) + body


def reset(packet: bytes) -> bytes:
    """The answer of a closed port."""
    source, destination, sequence, acknowledged = struct.unpack_from("!HHII", packet, HEADER)
    numbers = (acknowledged, 0, 0x50, RST) if packet[33] & ACK else (0, (sequence + 1) % 2**32, 0x50, RST | ACK)
    segment = struct.pack("!HHIIBB6x", destination, source, *numbers)
    return _answer(packet, TCP, _with_checksum(segment, 16, packet[12:20] + struct.pack("!HH", TCP, len(segment))))


def unreachable(packet: bytes, *, port: bool) -> bytes:
    """Says that the port, or else the host, cannot be reached."""
    return _answer(packet, ICMP, _with_checksum(struct.pack("!BB6x", 3, 3 if port else 1) + packet[: HEADER + 8], 2))


def datagram(packet: bytes, data: bytes) -> bytes:
    """The answer to a UDP packet."""
    source, destination = PORTS.unpack_from(packet, HEADER)
    return _answer(packet, UDP, struct.pack("!HHH2x", destination, source, 8 + len(data)) + data)
