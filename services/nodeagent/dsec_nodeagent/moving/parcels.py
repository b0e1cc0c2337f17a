"""Offering files to another keeper, and reading those of one."""

import asyncio
import contextlib
import os
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import zstandard
from nats.aio.client import Client

from dsec_common import bus, linux
from dsec_common.changes import Changes
from dsec_nodeagent.moving.messages import POLL, SILENCE, Parcel, Part, Piece, Pull, Settle, Settled
from dsec_nodeagent.vm.drives import extents, owned, scratch
from dsec_schemas import subjects, wire
from dsec_schemas.errors import InfrastructureError
from dsec_schemas.fields import new_id

M = TypeVar("M", bound=wire.Model)

PIECE = 896 << 10
"""Small enough for one message, even if compression makes it larger."""
_TAR = ["tar", "--xattrs", "--xattrs-include=*", "--numeric-owner", "--file=-"]


class Unchanging(NamedTuple):
    fd: int


Source = int | Unchanging | Path
"""A file's descriptor, or a directory. Neither may change while it is offered."""


async def ask(nats: Client, subject: str, request: wire.Model, reply: type[M]) -> tuple[M, bytes]:
    """Asks again until the other side has been silent for too long."""
    deadline = time.monotonic() + SILENCE
    while True:
        try:
            return wire.decode_reply(reply, await bus.send(nats, subject, wire.encode(request), 2 * POLL))
        except bus.Unanswered:
            if time.monotonic() > deadline:
                raise
            await asyncio.sleep(0.2)


def _tar(directory: Path | str, *arguments: str, stdin: int | None = None, stdout: int | None = None) -> None:
    env = {"PATH": "/usr/bin:/bin", "LC_ALL": "C"}
    done = subprocess.run(
        [*_TAR, *arguments], cwd=directory, env=env, stdin=stdin, stdout=stdout, stderr=subprocess.PIPE
    )
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise InfrastructureError(f"cannot copy the sandbox's files: {cause if len(cause) < 200 else cause[-200:]}")


def unpack_tree(archive: int, directory: str) -> None:
    """Into an empty directory. Blocks."""
    _tar(directory, "--extract", "--same-permissions", "--same-owner", "--warning=no-timestamp", stdin=archive)
    fd = os.open(directory, os.O_RDONLY)
    try:  # a write succeeds in memory, and may only later find the host's disk full
        linux.check(linux.libc.syncfs(fd), "writing the sandbox's files")
    finally:
        os.close(fd)


def _piece(fd: int, offset: int) -> tuple[Piece, bytes]:
    """Blocks, and closes `fd`."""
    with open(fd, "rb", buffering=0):
        if not (extent := next(extents(fd, offset), None)):
            return Piece(offset=offset), b""
        start, end = extent
        return Piece(offset=start), zstandard.compress(os.pread(fd, min(PIECE, max(end - start, 1 << 18)), start), 1)


class _Offer:
    def __init__(self, node_dir: Path, contents: bytes, sources: Sequence[Source]) -> None:
        """Blocks."""
        self.fds: list[int] = []
        self.parts: list[Part] = []
        with contextlib.ExitStack() as closing:
            with open(first := scratch(closing, node_dir), "wb", closefd=False) as file:
                file.write(contents)
            for source in (first, *sources):
                if isinstance(source, Path):  # with overlayfs' whiteouts and marks
                    fd = scratch(closing, node_dir)
                    _tar(source, "--create", "--format=posix", "--sparse", "--warning=no-file-ignored", ".", stdout=fd)
                else:
                    fd = source.fd if isinstance(source, Unchanging) else source
                self.fds.append(owned(closing, os.open(f"/proc/self/fd/{fd}", os.O_RDONLY)))  # an offset of its own
                info = os.fstat(fd)
                identity = f"{info.st_dev}.{info.st_ino}.{info.st_mtime_ns}" if isinstance(source, Unchanging) else None
                self.parts.append(Part(size=info.st_size, identity=identity))
            self.closing = closing.pop_all()
        self.touched = time.monotonic()


class Outbox:
    """The parcels that a keeper offers."""

    def __init__(self, node: str, keeper_id: int, node_dir: Path) -> None:
        self._node, self._keeper_id, self._node_dir = node, keeper_id, node_dir
        self._offers: dict[str, _Offer] = {}
        self._changes = Changes()

    async def offer(self, contents: wire.Model, sources: Sequence[Source]) -> Parcel:
        try:
            offer = await asyncio.to_thread(_Offer, self._node_dir, contents.model_dump_json().encode(), sources)
        except OSError as error:
            raise InfrastructureError(f"cannot pack the sandbox: {error}") from None
        self._offers[name := new_id()] = offer
        return Parcel(node=self._node, keeper=self._keeper_id, name=name, parts=offer.parts)

    def touch(self, parcel: Parcel) -> None:
        self._offers[parcel.name].touched = time.monotonic()

    def unused_for(self, parcel: Parcel) -> float:
        return time.monotonic() - self._offers[parcel.name].touched

    async def withdraw(self, parcel: Parcel) -> None:
        offer = self._offers.pop(parcel.name)
        self._changes.announce()
        await asyncio.to_thread(offer.closing.close)  # freeing a large file takes a while

    async def pull(self, request: Pull) -> tuple[Piece, bytes]:
        if not (offer := self._offers.get(request.parcel)):
            raise InfrastructureError(f"node {self._node} no longer offers the sandbox")
        offer.touched = time.monotonic()
        return await asyncio.to_thread(_piece, os.dup(offer.fds[request.part]), request.offset)

    async def settle(self, request: Settle) -> Settled:
        return Settled(over=await self._changes.until(lambda: request.parcel not in self._offers, POLL))


def _store(fd: int, offset: int, packed: bytes) -> int:
    """Returns where the data ends. What is zero stays a hole, in blocks of 64 KiB. Blocks."""
    data, zeros = zstandard.decompress(packed, PIECE), bytes(1 << 16)
    for start in range(0, len(data), len(zeros)):
        block = data[start : start + len(zeros)]
        if not zeros.startswith(block) and os.pwrite(fd, block, offset + start) < len(block):
            raise OSError("the node's disk is full")
    return offset + len(data)


async def fetch(nats: Client, parcel: Parcel, part: int, fd: int) -> None:
    """Into an empty file."""
    os.ftruncate(fd, size := parcel.parts[part].size)
    subject, offset = subjects.keeper(parcel.node, parcel.keeper, "pull"), 0
    while offset < size:
        piece, packed = await ask(nats, subject, Pull(parcel=parcel.name, part=part, offset=offset), Piece)
        if not packed:
            return
        offset = await asyncio.to_thread(_store, fd, piece.offset, packed)
