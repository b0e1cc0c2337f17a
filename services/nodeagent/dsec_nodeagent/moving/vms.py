"""A VM in a parcel: its memory, its disks, and its payload, which no two hosts build alike to the byte."""

import asyncio
import contextlib
import dataclasses
import os
import weakref
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

from dsec_nodeagent.keeper.backend import Host
from dsec_nodeagent.keeper.operation import Operation
from dsec_nodeagent.keeper.sandbox import STREAMS
from dsec_nodeagent.moving import parcels
from dsec_nodeagent.moving.contents import Contents, Guest
from dsec_nodeagent.moving.messages import Parcel
from dsec_nodeagent.vm import drives, dump, workshop
from dsec_nodeagent.vm.hardware import DiskFile, Files, Shape
from dsec_nodeagent.vm.origins import Saved
from dsec_nodeagent.vm.remote import Position, Underway
from dsec_nodeagent.vm.runner import VmRunner
from dsec_schemas.errors import InfrastructureError
from dsec_schemas.events import Assigned

KEEPS_PROCESSES = True
LINGER = 20.0

_unchanging: dict[tuple[str, int, str | None], tuple[int, asyncio.TimerHandle]] = {}
"""Payloads and memory files that have lately arrived. Most guests of one keeper have the same ones."""
_fetching = asyncio.Lock()


def can_leave(runner: VmRunner, op: Operation) -> bool:
    return op.action.kind in ("command", *STREAMS) and runner.can_go_on_elsewhere(op)


def lost_shells(runner: VmRunner) -> list[str]:
    return []


def standing_still(runner: VmRunner) -> AbstractAsyncContextManager[Callable[[], Saved]]:
    return runner.standing_still()


def pack(saved: Saved, contents: Contents) -> list[parcels.Source]:
    files, position = saved.files, saved.position
    chains = [chain[files.image_depth :] for chain in files.disks]
    contents.guest = Guest(
        processor=workshop.processor(),
        shape=dataclasses.astuple(saved.shape),
        dax=files.dax,
        image_depth=files.image_depth,
        memory=list(saved.dump.files),
        disks=[[(file.format, file.size) for file in chain] for chain in chains],
        number=position.number,
        unread=position.unread,
        unsent=position.unsent,
        underway=dict(position.underway),
        has_agent=saved.has_agent,
        has_baseline=saved.has_baseline,
        has_console=saved.has_console,
    )
    shared = map(parcels.Unchanging, (files.payload, *saved.dump.files.values()))
    return [*shared, saved.dump.stream, *(file.fd for chain in chains for file in chain)]


async def _shared(host: Host, parcel: Parcel, part: int, *, memory: bool) -> int:
    """A new descriptor."""
    key = parcel.node, parcel.keeper, parcel.parts[part].identity
    async with _fetching:
        if key in _unchanging:
            kept, expiry = _unchanging[key]
            expiry.cancel()
        else:
            with contextlib.ExitStack() as closing:
                fd = dump.memory_file(closing, 0) if memory else drives.scratch(closing, host.settings.node_dir)
                await parcels.fetch(host.nats, parcel, part, fd)
                dump.seal(fd) if memory else os.fchmod(fd, 0o444)
                kept = os.dup(fd)
        _unchanging[key] = (
            kept,
            asyncio.get_running_loop().call_later(LINGER, lambda: os.close(_unchanging.pop(key)[0])),
        )
        return os.dup(kept)


async def unpack(host: Host, order: Assigned, contents: Contents, parcel: Parcel) -> Saved:
    guest, moved = contents.guest, contents.memory is not None
    assert guest
    shape, parts = Shape(*guest.shape), iter(range(1, len(parcel.parts)))
    if shape.kvm and not (workshop.of(host).kvm and guest.processor == workshop.processor()):
        raise InfrastructureError("the VM was saved on another kind of processor")
    with contextlib.ExitStack() as closing:

        async def own() -> int:
            await parcels.fetch(host.nats, parcel, next(parts), fd := drives.scratch(closing, host.settings.node_dir))
            return fd

        payload = drives.owned(closing, await _shared(host, parcel, next(parts), memory=False))
        memory = {
            name: drives.owned(closing, await _shared(host, parcel, next(parts), memory=True)) for name in guest.memory
        }
        stream = await own()
        disks = [[DiskFile(await own(), *file) for file in chain] for chain in guest.disks]
        for chain in disks:
            for file in chain[:-1] if moved else chain:  # one that has moved goes on writing to its own
                os.fchmod(file.fd, 0o444)
        image = await asyncio.to_thread(drives.of_root, closing, host.settings, order.root.layers)
        files = Files(payload, [image.chain + chain for chain in disks], image.layers, guest.dax, guest.image_depth)
        underway = {key: Underway(*state) for key, state in guest.underway.items()}
        position = Position(guest.number, guest.unread, guest.unsent, underway)
        saved = Saved(
            shape,
            files,
            dump.Dump(stream, memory),
            position,
            guest.has_agent,
            guest.has_baseline,
            guest.has_console,
            moved,
        )
        weakref.finalize(saved, closing.pop_all().close)
    return saved
