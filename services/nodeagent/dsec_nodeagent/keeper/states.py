"""A container's earlier states: its baseline, the checkpoints that forks start from, and what has changed since."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from dsec_nodeagent.changes import PLATFORM, REFUSED
from dsec_nodeagent.container.child import Ending
from dsec_nodeagent.container.runtime import Container, Frozen, Runtime
from dsec_nodeagent.keeper import pipes
from dsec_nodeagent.keeper.machine import Machine
from dsec_nodeagent.keeper.operation import Operation
from dsec_schemas.errors import InfrastructureError, InvalidRequest, QuotaExceeded, Wrecked
from dsec_schemas.images import MAX_LAYERS
from dsec_schemas.operations import Changes, Checkpoint, Sieve, Sieved
from dsec_schemas.trajectories import placeholder

MAX_STACK = MAX_LAYERS + 18
MAX_RESTACKS, WORTH_RESTACKING = 16, 4 << 20
ABANDONED = 60.0
"""The sandbox stands still while its changes are read, so a client that stops reading gets this long."""


@dataclass(frozen=True, eq=False)
class Lineage:
    """What lies between a container's image and its writable layer."""

    frozen: tuple[Frozen, ...] = ()
    baseline: tuple[Frozen, ...] | None = None
    """The same, as it was at the baseline."""
    network_of: Container | None = None


def _may_restack(machine: Machine, lineage: Lineage) -> bool:
    """Whether its writable layer can itself become the frozen one, and is large enough for that to pay."""
    container = machine.container
    own_files = any(os.path.lexists(f"{container.disk.path}/upper{path}") for path in PLATFORM)
    pinned = own_files or machine.spec.protect or container.group.processes() or len(lineage.frozen) >= MAX_RESTACKS
    return bool(container.disk.device) and not pinned and container.usage().disk > WORTH_RESTACKING


def require_room(machine: Machine, lineage: Lineage) -> None:
    if len(machine.root.layers) + len(lineage.frozen) >= MAX_STACK:
        raise QuotaExceeded(f"a sandbox stacks at most {MAX_STACK} layers; a move or a generation of forks adds one")


async def checkpoint(
    runtime: Runtime, machine: Machine, lineage: Lineage, action: Checkpoint, shells: set[int]
) -> tuple[Lineage, Lineage]:
    """Its own lineage from here on, and that of a child that is made now."""
    container = machine.container
    require_room(machine, lineage)
    async with container.standing_still():
        if action.kind == "fork" and not action.drop_processes and (others := container.group.processes() - shells):
            raise InvalidRequest(
                f"the sandbox has {len(others)} running processes, and a container's fork carries only files; "
                "end them or pass drop_processes=True"
            )
        frozen = lineage.frozen
        if _may_restack(machine, lineage):
            frozen += (await runtime.restack(container, machine.root.layers, frozen),)
            lineage = replace(lineage, frozen=frozen)
        elif os.listdir(f"{container.disk.path}/upper"):
            frozen += (await container.copy_changes(len(machine.root.layers)),)
    baseline = frozen if action.kind == "baseline" or lineage.baseline is None else lineage.baseline
    return replace(lineage, baseline=baseline), Lineage(frozen, baseline)


async def sieve(
    runtime: Runtime, machine: Machine, lineage: Lineage, op: Operation, action: Sieve
) -> tuple[Lineage, Sieved]:
    """The lineage of a grader, and what it does not get."""
    kept, report = await runtime.new_frozen(machine.spec.disk, len(machine.root.layers)), bytearray()
    action = action.model_copy(update={"cwd": os.path.normpath(os.path.join(machine.cwd, action.cwd or ""))})
    await compare(runtime, machine, lineage, op, action, report.extend, kept.path)
    child = Lineage((*(lineage.baseline or ()), kept), None, machine.container if action.share_network else None)
    return child, Sieved.model_validate_json(report)


async def compare(
    runtime: Runtime,
    machine: Machine,
    lineage: Lineage,
    op: Operation,
    action: Changes | Sieve,
    sink: Callable[[bytes], None] | None = None,
    target: str = "",
) -> None:
    """Run `dsec_nodeagent.changes`. It prints to `sink`, or else to the operation."""
    layers, container, watch = machine.root.layers, machine.container, machine.watch()
    old = runtime.lower(layers, () if action.kind == "pack" else lineage.baseline or ())
    new = [*runtime.lower(layers, lineage.frozen), f"{container.disk.path}/upper"]
    secrets = [(value, placeholder(name).decode()) for name, value in machine.spec.secrets.items()]
    task = {"cwd": machine.cwd, "secrets": secrets} | action.model_dump()
    async with container.standing_still():
        reader, writer = os.pipe()
        with contextlib.closing(pipes.Source(reader, sink)) as source:
            if not sink:
                op.attach(0, source)
            with open(writer, "wb"):
                program = await runtime.comparer.start(writer, task, old, new, target)
            op.started, op.on_cancel = True, program.kill
            while not (await asyncio.wait([program.verdict], timeout=1))[0]:
                if op.cancelled or time.monotonic() - op.touched > ABANDONED:
                    program.kill()
            source.drain()
    code, message = program.verdict.result()
    machine.status(watch, Ending(code, False, None))
    if code:
        raise (Wrecked if code == REFUSED else InfrastructureError)(f"{action.kind}: {message}")
