"""Taking a sandbox's state to another node, for a move or a fork. It travels through the layer store, as a *parcel*."""

from pydantic import Field

from dsec_schemas.fields import Name
from dsec_schemas.wire import Message

SMALL_FORK = 16
"""Up to this many children start beside their parent, if its node has room."""


class Move(Message):
    """A keeper's `move`: these sandboxes are to leave, if they soon can. Each that does is reported as `Left`."""

    ids: list[Name] = Field(max_length=2000)
    drop_processes: bool = False
    """Whether a container may go, with its files alone."""


class Staying(Message):
    reasons: dict[str, str] = {}
    """Why each of the others has not left yet."""


class Export(Message):
    """A sandbox's `export`, from a keeper that is to start its fork. Ask again until there is a parcel."""

    checkpoint: Name


class Exported(Message):
    parcel: str | None = None


class Folder(Message):
    """The answer to imagefs's `folder`: where in the store this cluster keeps its layers."""

    name: str
