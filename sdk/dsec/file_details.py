"""Reading the records of `dsec_schemas.details`."""

from collections.abc import Iterator
from dataclasses import dataclass

from dsec_schemas.details import FIELDS
from dsec_schemas.errors import Wrecked


@dataclass(frozen=True, slots=True)
class Details:
    path: str
    """Absolute."""
    mode: int
    """With the type's bits, for the `stat` module. Of a link itself, not of its target."""
    size: int
    mtime: float
    owner: str
    group: str
    target: str | None
    """Where a link leads in the end."""
    target_mode: int
    """0 if nothing is there."""
    attributes: dict[str, str]
    """The extended attributes `user.*`, without that prefix."""


def _text(digits: str) -> str:
    return bytes.fromhex(digits).decode(errors="replace")


def described(data: bytes) -> Iterator[tuple[str, str, Details | None]]:
    """Each record's event and name, and the file if it exists."""
    fields = data.decode(errors="replace").split("\0")
    for start in range(0, len(fields) - 1, len(FIELDS)):
        try:
            event, name, path, mode, size, mtime, owner, group, target, kind, pairs = fields[
                start : start + len(FIELDS)
            ]
            attributes = {_text(key): _text(value) for key, value in (pair.split("=") for pair in pairs.split())}
            found = None
            if mode:
                when = int(mtime) / 1e9
                found = Details(path, int(mode), int(size), when, owner, group, target or None, int(kind), attributes)
        except (ValueError, OverflowError):
            raise Wrecked("the sandbox's description of its files cannot be read") from None
        yield event, name, found
