"""The streams of a `listen` operation, which holds a port on a sandbox's loopback for a server that is outside.

Each connection carries one request and one reply, and is numbered from 1. Both streams are frames. The listener
keeps a request until it has the whole reply, so a server that restarts sends `SYNC` and is told everything again.

The launcher imports this module, so it stays small.
"""

import struct

HEADER = struct.Struct("<BQI")
"""The kind, the connection's number, and the length of the data that follows."""

SYNC = 0
"""From the server: forget unfinished replies. The listener echoes it, repeats each open request, and sends an
empty `SYNC`."""
PART = 1
"""More of a request or of a reply."""
LAST = 2
"""The end of a reply; or, with no data, the client has closed its side."""
OPEN = 3
"""From the listener: a connection begins."""

MAX_CONNECTIONS = 256
"""More wait to be accepted."""
MAX_HELD = 64 << 20
"""Bytes of unanswered requests. A connection that would pass it is cut off."""


def frame(kind: int, number: int, data: bytes = b"") -> bytes:
    return HEADER.pack(kind, number, len(data)) + data


def take_frames(buffer: bytearray) -> list[tuple[int, int, bytes]]:
    """Remove the whole frames from the start of `buffer`."""
    frames = []
    while len(buffer) >= HEADER.size:
        kind, number, length = HEADER.unpack_from(buffer)
        if len(buffer) < (end := HEADER.size + length):
            break
        frames.append((kind, number, bytes(buffer[HEADER.size : end])))
        del buffer[:end]
    return frames
