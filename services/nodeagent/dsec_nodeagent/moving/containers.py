"""A container in a parcel: the layers between its image and its writable layer, and for a move that one too."""

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from pathlib import Path

from dsec_nodeagent.container import disks
from dsec_nodeagent.container.runtime import Frozen
from dsec_nodeagent.keeper.backend import Host
from dsec_nodeagent.keeper.containers import ContainerRunner
from dsec_nodeagent.keeper.operation import Operation
from dsec_nodeagent.keeper.sandbox import ENTRYPOINT, STREAMS
from dsec_nodeagent.keeper.states import Lineage, require_room
from dsec_nodeagent.moving import parcels
from dsec_nodeagent.moving.contents import Contents, Layers
from dsec_nodeagent.moving.messages import Parcel
from dsec_nodeagent.vm.drives import scratch
from dsec_schemas.errors import SandboxLost
from dsec_schemas.events import Assigned
from dsec_schemas.sandboxes import LONG_POLL

KEEPS_PROCESSES = False
FIRST_READ = 1.0
"""A client that starts a command only to wait for it has begun to by then."""


def can_leave(runner: ContainerRunner, op: Operation) -> bool:
    """A command whose result somebody waits for is seen to its end."""
    if op.id == ENTRYPOINT or op.action.kind in STREAMS:
        return op.started
    now = time.monotonic()
    awaited = op.outputs[0].unread is None and now - op.touched < 2 * LONG_POLL
    return bool(op.command and op.spawned and op.started and not awaited and now - op.received > FIRST_READ)


def lost_shells(runner: ContainerRunner) -> list[str]:
    return runner.shells


@contextlib.asynccontextmanager
async def standing_still(runner: ContainerRunner) -> AsyncIterator[Callable[[], Lineage]]:
    machine, lineage = runner.machine, runner.lineage
    async with machine.container.standing_still():
        disk = machine.container.disk
        if disks.complaints(disk) and await asyncio.to_thread(disks.lost_writes, disk):
            raise SandboxLost("it has lost some of its files: the node's own disk was full, or failed")
        if os.listdir(upper := f"{machine.container.disk.path}/upper"):
            require_room(machine, lineage)
            lineage = replace(lineage, frozen=(*lineage.frozen, Frozen(upper, len(machine.root.layers))))
        yield lambda: lineage


def pack(lineage: Lineage, contents: Contents) -> list[parcels.Source]:
    layers = list(dict.fromkeys((*lineage.frozen, *(lineage.baseline or ()))))
    contents.layers = Layers(
        above=[layer.above for layer in layers],
        frozen=[layers.index(layer) for layer in lineage.frozen],
        baseline=None if lineage.baseline is None else [layers.index(layer) for layer in lineage.baseline],
    )
    return [Path(layer.path) for layer in layers]


async def unpack(host: Host, order: Assigned, contents: Contents, parcel: Parcel) -> Lineage:
    described, disk, layers = contents.layers, order.spec.disk, []
    assert described
    for part, above in enumerate(described.above, 1):
        # Files that filled one disk may take a little more room on the next.
        layers.append(await host.runtime.new_frozen(disk if 4 * parcel.parts[part].size < disk else 2 * disk, above))
        with contextlib.ExitStack() as closing:
            await parcels.fetch(host.nats, parcel, part, archive := scratch(closing, host.settings.node_dir))
            await asyncio.to_thread(parcels.unpack_tree, archive, layers[-1].path)
    baseline = None if described.baseline is None else tuple(layers[number] for number in described.baseline)
    return Lineage(tuple(layers[number] for number in described.frozen), baseline)
