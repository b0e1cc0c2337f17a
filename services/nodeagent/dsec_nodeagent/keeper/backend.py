"""What a keeper needs of a backend. Everything that is the same on all of them is in `sandbox.Sandbox`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol
from weakref import WeakValueDictionary

from nats.aio.client import Client

from dsec_common.settings import Settings
from dsec_nodeagent.container.runtime import Runtime
from dsec_nodeagent.keeper.operation import Operation
from dsec_schemas.errors import NotFound
from dsec_schemas.events import Assigned
from dsec_schemas.fields import new_id
from dsec_schemas.operations import Exit


class Runner(Protocol):
    """One started sandbox."""

    async def run(self, op: Operation) -> Exit:
        """Carry out one operation: feed it `op.input`, give its output to `op.print`, and set `op.started`.

        Each operation is passed once. What the sandboxed code did is an `Exit`; anything else is an `Error`.
        It returns soon after `op.cancel`. A `Checkpoint` may come while the sandbox is paused; nothing else does.
        """

    async def close_shell(self, name: str) -> None: ...

    async def pause(self) -> int:
        """Stop it in its tracks and give its memory back to the host. Returns how many bytes that freed."""

    async def resume(self) -> None: ...

    def kill(self) -> None:
        """Make every `run` return, paused or not."""

    async def destroy(self) -> None:
        """After `kill`, once every `run` has returned. Leaves no process, mount or cgroup."""


class Backend(Protocol):
    async def create(self, sandbox_id: str, order: Assigned, lose: Callable[[str], None]) -> Runner:
        """The order's layers are mounted. The runner calls `lose`, with the cause, if the host takes it away."""


@dataclass(frozen=True)
class Host:
    """What a backend is made with."""

    settings: Settings
    nats: Client
    directory: Path
    """The keeper's own: a tmpfs that is unmounted, with all below it, when the keeper ends."""
    runtime: Runtime
    checkpoints: WeakValueDictionary[tuple[str, str], Any] = field(default_factory=WeakValueDictionary)
    """By sandbox and id. Lifecycle checks that a fork's parent is the caller's, so only the parent's may serve."""

    def hold(self, op: Operation, checkpoint: object) -> str:
        """Returns its id. The checkpoint lasts while the operation is held or a child refers to it."""
        self.checkpoints[op.sandbox_id, (name := new_id())] = op.holds = checkpoint
        return name

    def offer(self, op: Operation, checkpoint: object) -> None:
        """Answer a `fork` operation."""
        op.print(0, self.hold(op, checkpoint).encode())

    def origin(self, order: Assigned) -> Any:
        """The checkpoint that a fork starts from, or None if the order is not for a fork."""
        if (origin := order.spec.origin) and (origin.sandbox, origin.checkpoint) not in self.checkpoints:
            raise NotFound(f"the state that sandbox {origin.sandbox} kept for this fork is gone")
        return origin and self.checkpoints[origin.sandbox, origin.checkpoint]
