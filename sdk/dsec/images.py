"""`client.images`: the project's bases, workspaces and toolkits."""

import asyncio
import builtins
import contextlib
import os
import re
import tempfile
import warnings
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from dsec import image_git, image_pack
from dsec.blocking import Blocking, blocking
from dsec.connection import Connection
from dsec.image_layers import Layers, TransferLost, read_ahead
from dsec_schemas import images, wire
from dsec_schemas.errors import FileNotFound, InvalidRequest, PermissionDenied
from dsec_schemas.fields import new_id
from dsec_schemas.images import Conversion, ImageConfig, ImageInfo, LayerInfo

OnProgress = Callable[[int, int | None], object]
"""Called with the bytes done, and the total if it is known."""
Owner = int | str | tuple[int, int]

_ATTEMPTS = 3


class AsyncImages:
    def __init__(self, connection: Connection) -> None:
        self.layers = Layers(connection)

    async def add(
        self,
        source: str | os.PathLike[str],
        name: str,
        *,
        at: str | os.PathLike[str] | None = None,
        owner: Owner | None = None,
        commit: str | None = None,
        progress: OnProgress | None = None,
    ) -> ImageInfo:
        """Make an image of one layer from a directory or a tar file, and point the tag `name` at it.

        The files appear under `at`, by default the root. A directory's files belong to root and a tar's keep
        their owners, unless `owner` gives ids: `1000`, `"1000:100"` or `(1000, 100)`. With `commit`, the source
        is a git repository, packed as it was at that commit and without any later history.
        """
        holder, path = new_id(), Path(source).expanduser()
        wire.build(images.PutImage, holder=holder, name=name, layers=["0" * 64])  # a bad name fails before the work
        at = "/" if at is None else os.fspath(at)
        try:
            if not os.fspath(source):
                raise InvalidRequest("the source is empty; name a directory or a tar file")
            path.stat()
            conversion = wire.build(Conversion, at=at, owner=_ids(owner), whiteouts=not path.is_dir())
            with contextlib.ExitStack() as stack:
                if commit is not None:
                    copy = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="dsec-git-")))
                    await asyncio.to_thread(image_git.check_out, path, commit, copy)
                    path = copy
                layer = await self._upload(holder, path, conversion, progress)
        except OSError as error:
            kinds = {FileNotFoundError: FileNotFound, PermissionError: PermissionDenied}
            cause = f"cannot read {error.filename or path}: {error.strerror or error}"
            raise kinds.get(type(error), InvalidRequest)(cause) from None
        for note in layer.notes:
            warnings.warn(f"{name}: {note}", stacklevel=2)
        return await self.layers.put(holder, name, [layer.digest], ImageConfig())

    async def list(self) -> builtins.list[ImageInfo]:
        """One entry for each tag, in order of name."""
        found: builtins.list[ImageInfo] = []
        while True:
            request = images.ListImages(after=found[-1].name if found else "")
            page = await self.layers.ask("list", request, images.ImageList)
            found += page.images
            if not page.more:
                return found

    async def get(self, name: str) -> ImageInfo:
        """The image that `name`, `name:tag` or `name@digest` stands for."""
        return await self.layers.ask("get", wire.build(images.ImageRequest, image=name), ImageInfo)

    async def tag(self, image: str, name: str) -> ImageInfo:
        """Point the tag `name` at an existing image."""
        found = await self.get(image)
        return await self.layers.put(new_id(), name, found.layers, found.config)

    async def remove(self, name: str) -> None:
        """Remove a tag. Sandboxes that use the image go on, and `gc` frees its space afterwards."""
        await self.layers.ask("remove", wire.build(images.ImageRequest, image=name, id=new_id()), wire.Empty)

    async def prefetch(self, name: str, *, progress: OnProgress | None = None) -> None:
        """Bring the whole image into every node's cache."""
        await self._chore("prefetch", name, progress)

    async def gc(self, *, progress: OnProgress | None = None) -> int:
        """Delete what no tag, sandbox or import under way needs, and return the bytes freed in the store."""
        return await self._chore("gc", None, progress)

    async def _upload(self, holder: str, path: Path, conversion: Conversion, progress: OnProgress | None) -> LayerInfo:
        total = path.stat().st_size if path.is_file() else None
        if progress and path.is_dir():
            total = await asyncio.to_thread(image_pack.directory_size, path)

        async def pieces() -> AsyncIterator[bytes]:
            done = 0
            pack = image_pack.directory_pieces if path.is_dir() else image_pack.file_pieces
            async with contextlib.aclosing(read_ahead(pack(path))) as source:
                async for piece in source:
                    yield piece
                    done += len(piece)
                    if progress:
                        progress(done if total is None else min(done, total), total)

        for _ in range(_ATTEMPTS - 1 if path.is_file() or path.is_dir() else 0):  # a pipe can be read once
            with contextlib.suppress(TransferLost):
                return await self.layers.upload(holder, pieces(), conversion)
        return await self.layers.upload(holder, pieces(), conversion)

    async def _chore(self, verb: str, image: str | None, progress: OnProgress | None) -> int:
        async with self.layers.job() as job:
            request = wire.build(images.Chore, id=job.id, image=image)
            while True:
                state, _ = await job.ask(verb, request, images.Progress)
                if progress:
                    progress(state.bytes, state.total)
                if state.done:
                    return state.bytes


def _ids(owner: Owner | None) -> tuple[int, int] | None:
    if isinstance(owner, str):
        if not (match := re.fullmatch(r"(\d{1,10})(?::(\d{1,10}))?", "0" if owner == "root" else owner.strip())):
            raise InvalidRequest(f"owner: a layer has no user names; give ids, as in '1000:1000', not {owner!r}")
        return int(match[1]), int(match[2] or match[1])
    return (owner, owner) if isinstance(owner, int) else owner


class Images(Blocking[AsyncImages]):
    add = blocking(AsyncImages.add)
    list = blocking(AsyncImages.list)
    get = blocking(AsyncImages.get)
    tag = blocking(AsyncImages.tag)
    remove = blocking(AsyncImages.remove)
    prefetch = blocking(AsyncImages.prefetch)
    gc = blocking(AsyncImages.gc)
