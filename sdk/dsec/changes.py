"""What has changed in a sandbox: as a list, or as a new image."""

import contextlib
from collections.abc import Sequence
from typing import Literal, NamedTuple

from dsec.channel import Channel
from dsec.image_layers import Layers, check_name
from dsec.replay import Recorded
from dsec_schemas import wire
from dsec_schemas.errors import InvalidRequest, Wrecked
from dsec_schemas.fields import new_id
from dsec_schemas.images import Conversion, ImageInfo, ImageRequest
from dsec_schemas.operations import Changes

Kind = Literal["added", "modified", "deleted"]
_KINDS: dict[bytes, Kind] = {b"A": "added", b"M": "modified", b"D": "deleted"}


class Change(NamedTuple):
    kind: Kind
    path: str


async def diff(channel: Channel, exclude: Sequence[str]) -> list[Change]:
    listing = (await channel.run(wire.build(Changes, kind="diff", exclude=exclude))).stdout_bytes
    try:
        return [Change(_KINDS[line[:1]], line[1:].decode(errors="replace")) for line in listing.split(b"\0")[:-1]]
    except KeyError:
        raise Wrecked("the guest's list of changes cannot be read") from None


async def snapshot(channel: Channel, name: str, exclude: Sequence[str]) -> ImageInfo:
    layers, holder = Layers(channel.connection), new_id()
    check_name(name)
    action = wire.build(Changes, kind="pack", exclude=exclude)
    if not (root := (await channel.info()).root):
        raise InvalidRequest(f"sandbox {channel.sandbox_id} has not started")
    with await channel.operation(action, name.encode()) as op:
        if isinstance(op, Recorded) and not (op.step.whole or op.step.error):
            return await layers.ask("get", ImageRequest(image=name), ImageInfo)
        async with contextlib.aclosing(op.blocks()) as tar:
            layer = await layers.upload(holder, tar, Conversion())
    return await layers.put(holder, name, [*root.layers, layer.digest], root.config)
