"""The file calls `describe` and `set_attributes`. See `dsec_schemas.details`."""

from __future__ import annotations

import contextlib
import os
import stat

from dsec_schemas.details import FIELDS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_OWN = "user."


class Describer:
    def __init__(self, users: list[list[str]], groups: list[list[str]]) -> None:
        self._users, self._groups = ({row[2]: row[0] for row in reversed(rows)} for rows in (users, groups))

    def record(self, path: bytes, name: bytes, event: str = "", *, gone: bool = False) -> bytes:
        fields: list[object] = [event, name, b"/" + os.path.normpath(path).lstrip(b"/")]
        if not gone:
            status, target, target_mode = os.lstat(path), b"", 0
            if stat.S_ISLNK(status.st_mode):
                target = os.path.realpath(path)
                with contextlib.suppress(OSError):
                    target_mode = os.stat(path).st_mode
            uid, gid = str(status.st_uid), str(status.st_gid)
            fields += [status.st_mode, status.st_size, status.st_mtime_ns]
            fields += [self._users.get(uid, uid), self._groups.get(gid, gid), target, target_mode, _attributes(path)]
        fields += [""] * (len(FIELDS) - len(fields))
        texts = (field if isinstance(field, bytes) else os.fsencode(str(field)) for field in fields)
        return b"".join(text.replace(b"\0", b"") + b"\0" for text in texts)

    def describe(self, path: bytes, depth: int) -> Iterator[bytes]:
        if not depth:
            yield self.record(path, os.path.basename(os.path.normpath(path)))
            return
        for name, _ in walk(path, depth):
            with contextlib.suppress(FileNotFoundError):
                yield self.record(os.path.join(path, name), os.path.basename(name))


def walk(top: bytes, depth: float) -> Iterator[tuple[bytes, bool]]:
    """What lies below, in order, and whether it is a directory. One that cannot be listed counts as empty."""
    pending = [(name, 1) for name in sorted(os.listdir(top), reverse=True)]
    while pending:
        name, level = pending.pop()
        path = os.path.join(top, name)
        is_directory = os.path.isdir(path) and not os.path.islink(path)
        yield name, is_directory
        if is_directory and level < depth:
            with contextlib.suppress(OSError):
                pending += [(os.path.join(name, inner), level + 1) for inner in sorted(os.listdir(path), reverse=True)]


def _attributes(path: bytes) -> str:
    found = []
    with contextlib.suppress(OSError):
        for name in os.listxattr(path):
            if name.startswith(_OWN):
                found.append(f"{os.fsencode(name.removeprefix(_OWN)).hex()}={os.getxattr(path, name).hex()}")
    return " ".join(found)


def set_attributes(path: bytes, attributes: dict[str, str | None]) -> None:
    present = os.listxattr(path)
    for name, value in attributes.items():
        if value is not None:
            os.setxattr(path, _OWN + name, value.encode())
        elif _OWN + name in present:
            os.removexattr(path, _OWN + name)
