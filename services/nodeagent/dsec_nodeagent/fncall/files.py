"""A call's files, as the stream of `dsec_schemas.tree`."""

import stat
import time
from collections.abc import Iterable

from dsec_schemas import tree
from dsec_schemas.errors import InvalidRequest


def pack(files: Iterable[tuple[str, bytes]]) -> bytes:
    """The paths are those of a valid `Program`. Empty if there are no files."""
    now = time.time_ns()

    def header(kind: int, name: str, size: int = 0) -> bytes:
        return tree.HEADER.pack(kind | 0o755, 0, 0, now, size, len(name.encode())) + name.encode()

    stream: list[bytes] = []
    inside: list[str] = []
    last: list[str] | None = None
    for names, data in sorted((path.split("/"), data) for path, data in files):
        if last and names[: len(last)] == last:
            raise InvalidRequest(f"files: the path {'/'.join(last)!r} is used twice, or is the code's own")
        while names[: len(inside)] != inside:
            stream.append(tree.END)
            inside.pop()
        for name in names[len(inside) : -1]:
            stream.append(header(stat.S_IFDIR, name))
            inside.append(name)
        stream += [header(stat.S_IFREG, names[-1], len(data)), data]
        last = names
    return b"".join([header(stat.S_IFDIR, "."), *stream, tree.END * (len(inside) + 1)]) if stream else b""
