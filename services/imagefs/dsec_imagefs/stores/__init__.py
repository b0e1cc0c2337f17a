"""Where layers are kept. An object is written once, whole, under a key `folder/name` that is never reused.

Calls block and may come from many threads. A failure is an `OSError`; a missing object is `FileNotFoundError`,
but only where the store itself is present.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from dsec_schemas.errors import InvalidRequest


class Span(NamedTuple):
    key: str
    offset: int
    length: int


class Store(Protocol):
    def prepare(self, folder: str) -> None:
        """Make a folder, if need be. `put` never does: a store that has lost one is not the store that it was."""

    def put(self, key: str, data: bytes) -> None:
        """Once this returns, the object is durable and every node can read it."""

    def read(self, spans: Sequence[Span]) -> list[bytes]:
        """The bytes of each span, in order. A span that passes its object's end comes back short."""

    def sizes(self, folder: str) -> dict[str, int]:
        """The size of each object in `folder`, by key."""

    def delete(self, key: str) -> None:
        """Deleting what is not there succeeds."""


def open_store(url: str) -> Store:
    """Each kind is imported only when it is asked for."""
    scheme, separator, rest = url.partition("://")
    if not separator or scheme == "file":
        from dsec_imagefs.stores.directory import DirectoryStore

        return DirectoryStore(Path(rest or url).absolute())
    if scheme == "3fs":
        from dsec_imagefs.stores.threefs import open_3fs

        return open_3fs(Path("/", rest))
    if scheme == "s3":
        from dsec_imagefs.stores.s3 import S3Store

        return S3Store(url)
    raise InvalidRequest(f"a store is a directory, 3fs:///PATH or s3://BUCKET/PREFIX, not {scheme}://")
