"""The steps that the client writes itself: COPY, ADD and WORKDIR."""

import asyncio
import contextlib
import hashlib
import os
import posixpath
import re
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

from dsec.building import origins
from dsec.building.context import Context, clean
from dsec.building.placing import Placer
from dsec.building.workshop import Workshop
from dsec.image_pack import Item
from dsec.sources import bundles
from dsec_schemas.errors import InvalidRequest

Selection = list[tuple[str, list[Item]]]
"""Each source's base name and items."""


@dataclass
class Copy:
    """A COPY or an ADD, with its variables filled in."""

    sources: list[str]
    texts: list[tuple[str, str]]
    """The name and content of each heredoc."""
    target: str
    into: bool
    """The target was written as a directory."""
    is_add: bool
    chown: str | None
    chmod: str | None
    checksum: str | None

    def __post_init__(self) -> None:
        if self.chmod and not re.fullmatch(r"0*[0-7]{1,4}", self.chmod):
            raise InvalidRequest(f"--chmod={self.chmod} is not supported; give the mode in octal")
        for source in self.sources:
            if re.match(r"git@|(git|ssh)://|https?://[^#]*\.git(#|$)", source):
                raise InvalidRequest("a git repository as a source is not supported; clone it into the context")
            if _is_url(source) and not self.is_add:
                raise InvalidRequest("COPY takes no URL; ADD does")
        if self.checksum and not (len(self.sources) == 1 and _is_url(self.sources[0])):
            raise InvalidRequest("--checksum is for one URL")


def _is_url(source: str) -> bool:
    return source.startswith(("http://", "https://"))


def _sha256(pieces: Iterable[bytes]) -> str:
    hashed = hashlib.sha256()
    for piece in pieces:
        hashed.update(piece)
    return hashed.hexdigest()


def _fingerprint(selection: Selection) -> str:
    """Of all but times, so that a fresh checkout finds the cache."""

    def describe(name: str, item: Item) -> bytes:
        member = item.member
        content = _sha256(item.content()) if member.size else ""
        fields = name, member.name, member.type, member.mode, member.linkname, member.pax_headers, content
        return ascii(fields).encode()

    return _sha256(describe(name, item) for name, items in selection for item in items)


async def from_context(shop: Workshop, below: list[str], copy: Copy, context: Context) -> str | None:
    def opened(items: list[Item]) -> list[Item]:
        top = items[0]
        return (copy.is_add and top.member.isreg() and top.path and origins.unpacked(top.path, stack)) or items

    async def read() -> Selection:
        return [(name, await asyncio.to_thread(opened, items)) for name, items in local] + others

    def stamps() -> list[int]:
        files = (item.path for _, items in local for item in items if item.member.size)
        return [os.stat(path).st_ctime_ns for path in files if path]

    async def make() -> str | None:
        layer = await _write(shop, below, copy, read)
        if await asyncio.to_thread(stamps) != before:  # the cache would give this layer for other content
            raise InvalidRequest("a file changed while it was being copied")
        return layer

    with contextlib.ExitStack() as stack:
        local: Selection = []
        others: Selection = [(name, [origins.text_item(text)]) for name, text in copy.texts]
        for source in copy.sources:
            if _is_url(source):
                others.append(await _download(source, copy.checksum, stack))
            else:
                local += await origins.select(context, source)
        before = await asyncio.to_thread(stamps)
        inputs = [vars(copy), await asyncio.to_thread(_fingerprint, local + others)]
        return await shop.step(below, inputs, make)


async def _download(url: str, checksum: str | None, stack: contextlib.ExitStack) -> tuple[str, list[Item]]:
    item = await origins.download(url, stack.enter_context(bundles.scratch_file()))
    if checksum and checksum != (found := f"sha256:{await asyncio.to_thread(_sha256, item.content())}"):
        raise InvalidRequest(f"the download's checksum is {found}, not {checksum}")
    return posixpath.basename(clean(unquote(urlsplit(url).path))) or "download", [item]


async def from_image(shop: Workshop, below: list[str], copy: Copy, origin: list[str]) -> str | None:
    async def fetch() -> Selection:
        async with shop.sandbox(origin) as sandbox:
            files = origins.StageFiles(sandbox.files, scratch)
            selection = [found for source in copy.sources for found in await origins.select(files, source)]
        return selection + [(name, [origins.text_item(text)]) for name, text in copy.texts]

    with bundles.scratch_file() as scratch:
        return await shop.step(below, [vars(copy), origin], lambda: _write(shop, below, copy, fetch))


async def _write(shop: Workshop, below: list[str], copy: Copy, read: Callable[[], Awaitable[Selection]]) -> str | None:
    selection = await read()
    async with shop.sandbox(below) as sandbox:
        placer = Placer(sandbox.files)
        placer.mode = int(copy.chmod, 8) if copy.chmod else None
        if copy.chown:
            await placer.set_owner(copy.chown)
        into = copy.into or await placer.is_directory(copy.target)
        if len(selection) > 1 and not into and not all(items[0].member.isdir() for _, items in selection):
            raise InvalidRequest(f"several files cannot all become {copy.target}; end a directory's name with '/'")
        for name, items in selection:
            inside = into and not items[0].member.isdir()
            await placer.place(items, posixpath.join(copy.target, name) if inside else copy.target)
    return await shop.pack(placer.items) if placer.changed else None


async def make_directory(shop: Workshop, below: list[str], path: str, user: str | None) -> str | None:
    async def make() -> str | None:
        async with shop.sandbox(below) as sandbox:
            placer = Placer(sandbox.files)
            if await placer.is_directory(path):
                return None
            if user:
                await placer.set_owner(user, login_group=True)
            await placer.directory(path)
        return await shop.pack(placer.items)

    return await shop.step(below, ["WORKDIR", path, user], make)
