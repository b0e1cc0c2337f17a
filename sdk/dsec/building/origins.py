"""What COPY and ADD read, each as tar items. The first is the thing itself, named ""; the rest lie below it."""

import asyncio
import contextlib
import copy
import functools
import os
import posixpath
import stat
import tarfile
import time
from collections.abc import Generator
from typing import IO

import requests

from dsec.building.context import Context, clean
from dsec.building.patterns import matcher
from dsec.files import AsyncFiles
from dsec.image_pack import Item
from dsec.sources import bundles
from dsec_schemas import tars, tree
from dsec_schemas.errors import FileNotFound, InfrastructureError, InvalidRequest, NotFound
from dsec_schemas.wire import CHUNK

MAX_ITEMS = 2_000_000
_ZSTD = b"\x28\xb5\x2f\xfd"


class StageFiles:
    """The files of another stage or image. The stream that brings them has no hard links or xattrs."""

    where = "that stage or image"

    def __init__(self, files: AsyncFiles, scratch: IO[bytes]) -> None:
        self._files, self._scratch = files, scratch

    async def names(self, directory: str) -> list[str]:
        with contextlib.suppress(FileNotFound):
            return [entry.name for entry in await self._files.list(f"/{directory}")]
        return []

    async def items(self, path: str) -> list[Item]:
        if not path:  # these are the platform's
            found = [directory_item()]
            for name in await self.names(""):
                if name not in ("dev", "proc", "sys"):
                    found += await self._top_level(name)
            return found
        start = self._scratch.seek(0, os.SEEK_END)
        try:
            async with contextlib.aclosing(self._files.packed(f"/{path}")) as blocks:
                async for block in blocks:
                    await asyncio.to_thread(self._scratch.write, block)
        except FileNotFound:
            return []
        return await asyncio.to_thread(self._read, start)

    async def _top_level(self, name: str) -> list[Item]:
        if (await self._files.stat(f"/{name}")).type == "symlink":
            link = tarfile.TarInfo(name)
            link.type, link.linkname = tarfile.SYMTYPE, clean(await self._files.realpath(f"/{name}")) or "."
            return [Item(link)]
        found = await self.items(name)
        for item in found:
            item.member.name = posixpath.join(name, item.member.name).rstrip("/")
        return found

    def _read(self, start: int) -> list[Item]:
        file, found, above = self._scratch, [], list[str]()
        file.seek(start)
        while head := file.read(tree.HEADER.size):
            mode, uid, gid, mtime, size, length = tree.HEADER.unpack(head)
            name = os.fsdecode(file.read(length))
            if not mode:
                above.pop()
                continue
            member = tarfile.TarInfo(posixpath.join(above[-1], name) if above else "")
            member.mode, member.uid, member.gid, member.mtime = stat.S_IMODE(mode), uid, gid, max(0, mtime // 10**9)
            found.append(Item(member, functools.partial(bundles.section, file.fileno(), file.tell(), size)))
            if stat.S_ISDIR(mode):
                member.type = tarfile.DIRTYPE
                above.append(member.name)
            elif stat.S_ISLNK(mode):
                member.type, member.linkname = tarfile.SYMTYPE, os.fsdecode(file.read(size))
            else:
                member.size = size
                file.seek(size, os.SEEK_CUR)
        return found


async def select(origin: Context | StageFiles, pattern: str) -> list[tuple[str, list[Item]]]:
    """What a source stands for, each with its base name. As in Docker, only a wildcard may find nothing."""
    paths, wild = [""], False
    for part in filter(None, clean(pattern).split("/")):
        if any(letter in part for letter in "*?["):
            found = [(path, name) for path in paths for name in await origin.names(path)]
            paths, wild = [posixpath.join(path, name) for path, name in found if matcher(part)(name)], True
        else:
            paths = [posixpath.join(path, part) for path in paths]
    selected = [(posixpath.basename(path), items) for path in paths if (items := await origin.items(path))]
    if not (selected or wild):
        raise FileNotFound(f"{pattern} is not in {origin.where}")
    return selected


def directory_item() -> Item:
    member = tarfile.TarInfo("")
    member.type, member.mode, member.mtime = tarfile.DIRTYPE, 0o755, int(time.time())
    return Item(member)


def text_item(text: str) -> Item:
    member = tarfile.TarInfo("")
    member.size, member.mtime = len(data := text.encode(errors="surrogateescape")), int(time.time())
    return Item(member, lambda: [data])


async def download(url: str, scratch: IO[bytes]) -> Item:
    """With the caller's network."""

    def pieces() -> Generator[bytes, None, None]:
        try:
            with requests.get(url, stream=True, timeout=(10, 60), headers={"Accept-Encoding": "identity"}) as response:
                if not response.ok:
                    kind = NotFound if response.status_code < 500 else InfrastructureError
                    raise kind(f"cannot download the file: the server answered {response.status_code}")
                yield from response.iter_content(CHUNK)
        except requests.RequestException as error:
            raise InfrastructureError(f"cannot download the file: {error}") from None

    await bundles.spool(pieces(), scratch)
    member = tarfile.TarInfo("")
    member.size, member.mode = scratch.tell(), 0o600
    return Item(member, functools.partial(bundles.section, scratch.fileno(), 0, member.size))


def unpacked(path: str, stack: contextlib.ExitStack) -> list[Item] | None:
    """What a tar holds, or None if the file is no tar. Blocks."""

    def content(member: tarfile.TarInfo) -> Generator[bytes, None, None]:
        with bundles.readable():
            if file := archive.extractfile(member):
                yield from iter(lambda: file.read(CHUNK), b"")

    try:
        with bundles.readable():
            archive = stack.enter_context(tarfile.open(path, tarinfo=tars.Member))  # noqa: SIM115
    except InvalidRequest:
        with open(path, "rb") as file:
            if file.read(len(_ZSTD)) == _ZSTD:
                raise InvalidRequest(
                    f"ADD cannot unpack {os.path.basename(path)}, which is zstd; use gzip or xz, or COPY it as it is"
                ) from None
        return None
    found = [directory_item()]
    with bundles.readable():
        for original in archive:
            if len(found) > MAX_ITEMS:
                raise InvalidRequest(f"the archive has more than {MAX_ITEMS:,} entries")
            member = copy.copy(original)
            member.name = clean(original.name)
            member.pax_headers = {key: text for key, text in original.pax_headers.items() if ".xattr." in key}
            if member.isreg():
                member.type = tarfile.REGTYPE
            elif member.islnk():
                member.linkname = clean(member.linkname)
            if member.name:
                found.append(Item(member, functools.partial(content, original)))
    return found if archive.getmembers() else None  # a file of zeros looks like an empty tar
