"""Images from registries, Docker daemons and archives, and back.

All of it runs on the caller's machine, with the caller's credentials, files and network. The cluster only
ever receives tars, and checks each against the digest that the image's config gives for it.
"""

import contextlib
import os
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import NamedTuple

from dsec_schemas.errors import BY_KIND, Error, InvalidRequest, of_errno
from dsec_schemas.images import ImageConfig

OnProgress = Callable[[int, int | None], object]
"""Called with the bytes done, and the total if it is known."""


class Blob(NamedTuple):
    """One layer's tar, compressed or not. It is read only if the cluster lacks the layer."""

    diff_id: str
    """The digest of the plain tar, which is the same in every source."""
    size: int
    read: Callable[[], AsyncGenerator[bytes, None]]


class Source(NamedTuple):
    config: ImageConfig
    blobs: list[Blob]
    """Lowest first."""


def prefixed(where: str, error: Error) -> Error:
    """The same public kind of error, with `where` in front."""
    kind: type[Error] = next(kind for kind in type(error).__mro__ if kind in BY_KIND.values())
    return kind(f"{where}: {error}")


@contextlib.contextmanager
def local_errors() -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except OSError as error:
        kind = of_errno(error.errno) if error.errno else InvalidRequest
        where = f"{os.fsdecode(error.filename)}: " if isinstance(error.filename, str | bytes) else ""
        raise kind(f"on this machine: {where}{error.strerror or error}") from None
