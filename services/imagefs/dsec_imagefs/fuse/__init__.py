"""The process that shows each layer as one file. Its death breaks every mount above it, so it does little.

It reads the cache, verifies and decompresses. For all else it asks the fetcher, which connects to its Unix
socket, and it outlives the fetcher: reads wait for the next one. These are the frames on that socket.
"""

import struct

HELLO = b"1"
"""Sent to each fetcher that connects, once the file system is mounted."""

REQUEST = struct.Struct("<B32si")
"""Kind, layer, chunk number."""
WANT, USED = range(2)
"""`USED` reports a read from the cache, and has no answer."""

INDEX = -1
"""In place of a chunk number: the layer's index."""

ANSWER = struct.Struct("<32si?I")
"""Layer, chunk number, success, and the length of what follows: the bytes, or the cause of the failure."""
