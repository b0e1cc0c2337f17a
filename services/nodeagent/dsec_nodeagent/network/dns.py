"""A sandbox's DNS questions, and our answers. No question is ever passed on as it came."""

import re
import struct
from dataclasses import dataclass

FOUND, FAILED, NO_SUCH_NAME = 0, 2, 3
_HEADER, _A, _TTL = 12, 1, 5
_LABEL = re.compile(rb"[A-Za-z0-9_-]{1,63}")


@dataclass(frozen=True)
class Question:
    name: str
    wants_address: bool
    _message: bytes

    @classmethod
    def read(cls, message: bytes) -> "Question | None":
        """None unless it asks about one well-formed host name."""
        if len(message) <= _HEADER or message[2] & 0xF8 or message[4:6] != b"\0\1":
            return None
        labels, at = [], _HEADER
        while at < min(len(message), _HEADER + 254) and (size := message[at]):
            labels.append(message[at + 1 : (at := at + 1 + size)])
        if len(message) < at + 5 or message[at] or at > _HEADER + 254 or not all(map(_LABEL.fullmatch, labels)):
            return None
        kind = int.from_bytes(message[at + 1 : at + 3])
        return cls(b".".join(labels).decode().lower(), kind == _A, message[: at + 5]) if labels else None

    def answer(self, code: int, address: bytes | None = None) -> bytes:
        record = struct.pack("!HHHIH4s", 0xC000 | _HEADER, _A, 1, _TTL, 4, address) if address else b""
        header = struct.pack("!HHH4x", 0x8180 | code, 1, bool(record))
        return self._message[:2] + header + self._message[_HEADER:] + record


def malformed(message: bytes) -> bytes:
    return message[:2] + struct.pack("!H8x", 0x8181)
