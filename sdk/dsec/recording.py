"""Putting a value of the caller's own in the trajectory, so that a replay need not compute it again."""

import asyncio
import contextlib
import inspect
import json
from collections.abc import Callable, Iterator
from typing import Any

from dsec.blocking import wait
from dsec.channel import Channel
from dsec.connection import abandon
from dsec.operation import Operation
from dsec.replay import Recorded, skipped_by_replay
from dsec_schemas import wire
from dsec_schemas.errors import InvalidRequest
from dsec_schemas.operations import Record
from dsec_schemas.trajectories import MAX_DATA

ATTEND_AFTER = 0.2


async def _begin(channel: Channel, name: str, content: bytes) -> Operation:
    """The step takes its place before the function runs, since other calls may come meanwhile."""
    op = await channel.operation(wire.build(Record, name=name), content)
    await op.start(more_input=True, detach=True)
    return op


@contextlib.contextmanager
def _calling() -> Iterator[None]:
    token = skipped_by_replay.set(True)
    try:
        yield
    finally:
        skipped_by_replay.reset(token)


def _encode(value: Any) -> bytes:
    try:
        data = json.dumps(value, ensure_ascii=False).encode()
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"record takes plain JSON data: {error}") from None
    if len(data) > MAX_DATA:
        raise InvalidRequest(f"the value has {len(data):,} bytes as JSON; the limit is {MAX_DATA:,}")
    return data


async def _finish(op: Operation, data: bytes) -> Any:
    with op:
        await op.write(memoryview(data), close=True)
        await op.collect()
    return json.loads(op.value() if isinstance(op, Recorded) else data)


async def _give_up(op: Operation) -> None:
    op.release()


async def _attend(op: Operation) -> None:
    """An open request is activity. Most calls end before it is worth making one."""
    await asyncio.sleep(ATTEND_AFTER)
    await op.from_the_start().collect()


async def record(
    channel: Channel, name: str, function: Callable[[], Any], content: bytes = b"", *, attend: bool = False
) -> Any:
    """With `attend`, the sandbox does not count as idle while the function runs."""
    op, data = await _begin(channel, name, content), b""
    try:
        if not isinstance(op, Recorded):
            with _calling(), contextlib.ExitStack() as meanwhile:
                if attend:
                    meanwhile.callback(abandon, asyncio.ensure_future(_attend(op)))
                data = _encode(await value if inspect.isawaitable(value := function()) else value)
    except BaseException:
        await _give_up(op)
        raise
    return await _finish(op, data)


def record_blocking(channel: Channel, name: str, function: Callable[[], Any]) -> Any:
    """The same, with the function on the caller's thread."""
    op, data = wait(_begin(channel, name, b"")), b""
    try:
        if not isinstance(op, Recorded):
            with _calling():
                data = _encode(function())
    except BaseException:
        wait(_give_up(op))
        raise
    return wait(_finish(op, data))
