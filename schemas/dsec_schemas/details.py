"""The streams of the file calls `describe` and `watch`.

Both print *records*: `FIELDS` texts, each ended by a NUL. A watch prints them only when it is asked, by one byte of
input, as a *batch*: a `LENGTH`, and that many bytes. The launcher imports this module, so it stays small.
"""

import struct

FIELDS = ("event", "name", "path", "mode", "size", "mtime", "owner", "group", "target", "target_mode", "attributes")
"""From `mode` on they are empty if the file is gone. Attributes are `name=value` in hex, with spaces between."""
LENGTH = struct.Struct("<I")

NOW, SOON = b"n", b"s"
"""Ask a watch for what has happened so far; or for that, once anything has."""
MAX_UNREAD = 16 << 20
"""Bytes of records. A watch that holds more fails."""
