"""What moving needs of a backend."""

import importlib
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

from dsec_nodeagent.keeper.backend import Host
from dsec_nodeagent.keeper.operation import Operation
from dsec_nodeagent.moving.contents import Contents
from dsec_nodeagent.moving.messages import Parcel
from dsec_nodeagent.moving.parcels import Source
from dsec_schemas.events import Assigned


class Kind(Protocol):
    """A module: `containers` or `vms`. Its runners and checkpoints are that backend's."""

    KEEPS_PROCESSES: bool
    """If so, the runner of one that has moved begins paused."""

    def can_leave(self, runner: Any, op: Operation) -> bool:
        """Whether a move need not wait for this operation, which is under way."""

    def lost_shells(self, runner: Any) -> list[str]: ...

    def standing_still(self, runner: Any) -> AbstractAsyncContextManager[Callable[[], Any]]:
        """Gives a function that returns its checkpoint, without a copy. That is good until the block ends."""

    def pack(self, checkpoint: Any, contents: Contents) -> list[Source]:
        """Describe it in `contents`, and return the parcel's further parts."""

    async def unpack(self, host: Host, order: Assigned, contents: Contents, parcel: Parcel) -> object:
        """The checkpoint, on this node."""


def of(order: Assigned) -> Kind:
    name = "containers" if order.spec.backend == "container" else "vms"
    kind: Kind = importlib.import_module(f"dsec_nodeagent.moving.{name}")
    return kind
