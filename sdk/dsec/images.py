"""`client.images`: the project's bases, workspaces and toolkits."""

import asyncio
import builtins
import contextlib
import os
import re
import tempfile
import warnings
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from dsec import image_disk, image_git, image_pack
from dsec.blocking import Blocking, blocking
from dsec.connection import Connection
from dsec.image_layers import Layers, check_name, read_ahead
from dsec.sources import OnProgress
from dsec.sources.first_use import FirstUse
from dsec_schemas import images, wire
from dsec_schemas.errors import Error, FileNotFound, InvalidRequest, PermissionDenied
from dsec_schemas.fields import new_id
from dsec_schemas.images import Conversion, ImageConfig, ImageInfo, LayerInfo
from dsec_schemas.operations import SetNetwork

Owner = int | str | tuple[int, int]


class AsyncImages:
    """Docker's formats and builds load their libraries when they are first used."""

    def __init__(self, connection: Connection, create: Callable[..., Awaitable[Any]]) -> None:
        self.layers = Layers(connection)
        self.first_use = FirstUse(self.layers)
        self._create = create

    async def add(
        self,
        source: str | os.PathLike[str],
        name: str | None = None,
        *,
        at: str | os.PathLike[str] | None = None,
        owner: Owner | None = None,
        commit: str | None = None,
        platform: str | None = None,
        progress: OnProgress | None = None,
    ) -> ImageInfo:
        """Make an image from `source`, and point the tag `name` at it.

        A source that starts with `docker://`, `docker-daemon:`, `docker-archive:` or `oci:` is a whole image, for
        the cluster's `platform` unless another is given, and by default its own name.

        A directory, a tar file, or a qcow2 or raw disk for `backend="vm"` becomes one layer. The files appear
        under `at`, by default the root. A directory's files belong to root and a tar's keep their owners, unless
        `owner` gives ids: `1000`, `"1000:100"` or `(1000, 100)`. With `commit`, the source is a git repository,
        packed as it was at that commit and without any later history.
        """
        if isinstance(source, str) and source.startswith(images.SOURCES):
            if (at, owner, commit) != (None, None, None):
                raise InvalidRequest("at, owner and commit are for a directory or a tar file, not for a whole image")
            from dsec.sources.importer import import_image

            info = await import_image(self.layers, source, source if name is None else name, platform, progress)
            return _noted(info)
        if name is None or platform:
            raise InvalidRequest("a directory or a tar file needs a name, and has no platform")
        holder, path = new_id(), Path(source).expanduser()
        check_name(name)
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
        return _noted(await self.layers.put(holder, name, [layer.digest], ImageConfig()), layer.notes)

    async def add_many(
        self,
        sources: Iterable[str | tuple[str, str]],
        *,
        parallel: int = 4,
        refresh: bool = False,
        platform: str | None = None,
        return_exceptions: bool = False,
        progress: OnProgress | None = None,
        on_done: Callable[[ImageInfo | Error], object] | None = None,
    ) -> builtins.list[Any]:
        """Import whole images, each given as a source or as (source, name). The results are in the same order.

        A second call resumes the first. It reads only the layers that are missing, and does not even ask the
        registry about a `docker://` source that is here under its own name, unless `refresh` is set.
        """
        from dsec.sources.batch import Batch

        batch = Batch(self.first_use, self.layers, refresh, platform, return_exceptions, progress, on_done)
        return [_noted(item) if isinstance(item, ImageInfo) else item for item in await batch.run(sources, parallel)]

    async def export(
        self, name: str, target: str | os.PathLike[str] | IO[bytes], *, progress: OnProgress | None = None
    ) -> None:
        """Give an image to Docker. `target` is a file, `docker-archive:PATH[:NAME]` or `docker-daemon:[NAME]`."""
        from dsec.sources.export import export_image

        place = os.path.abspath(target) if isinstance(target, os.PathLike) else target
        image = await self.first_use.existing(name) or await self.get(name)
        await export_image(self.layers, image, place, progress or (lambda done, total: None))

    async def build(
        self,
        context: str | os.PathLike[str],
        name: str,
        *,
        dockerfile: str | os.PathLike[str] | None = None,
        args: Mapping[str, str] | None = None,
        target: str | None = None,
        cache: bool = True,
        pull: bool = True,
        cpu: float | None = None,
        memory: int | str | None = None,
        disk: int | str | None = None,
        network: Sequence[str] = (),
        timeout: float = 3600,
        on_output: Callable[[str], object] | None = None,
    ) -> ImageInfo:
        """Run a Dockerfile, by default the one in the directory `context`, and tag the result as `name`.

        `args` are values for its ARGs, and `target` is the stage to stop at. The limits hold for each step.
        `network` holds the rules of each RUN. One that fails raises `InvalidRequest`, with the end of its output.
        Without `pull`, an image that the project lacks raises `NotFound`, and no registry is asked.
        """
        from dsec.building.builder import build_image
        from dsec.building.workshop import Workshop

        check_name(name)
        rules = wire.build(SetNetwork, network=network).network
        limits = {"cpu": cpu, "memory": memory, "disk": disk}
        shop = Workshop(self.layers, self.first_use, self._create, limits, rules, cache, timeout, on_output, pull)
        return await build_image(
            shop, Path(context), Path(dockerfile) if dockerfile else None, args or {}, target, name
        )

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

        async def pieces() -> AsyncGenerator[bytes, None]:
            done = 0
            pack = image_pack.directory_pieces if path.is_dir() else image_pack.file_pieces
            pack = image_disk.disk_pieces if image_disk.is_disk(path) else pack
            async with contextlib.aclosing(read_ahead(pack(path))) as source:
                async for piece in source:
                    yield piece
                    done += len(piece)
                    if progress:
                        progress(done if total is None else min(done, total), total)

        if path.is_file() or path.is_dir():  # a pipe can be read once
            return await self.layers.convert(holder, pieces, conversion)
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


def _noted(image: ImageInfo, notes: Iterable[str] | None = None) -> ImageInfo:
    for note in image.notes if notes is None else notes:
        warnings.warn(f"{image.name}: {note}", stacklevel=3)
    return image


def _ids(owner: Owner | None) -> tuple[int, int] | None:
    if isinstance(owner, str):
        if not (match := re.fullmatch(r"(\d{1,10})(?::(\d{1,10}))?", "0" if owner == "root" else owner.strip())):
            raise InvalidRequest(f"owner: a layer has no user names; give ids, as in '1000:1000', not {owner!r}")
        return int(match[1]), int(match[2] or match[1])
    return (owner, owner) if isinstance(owner, int) else owner


class Images(Blocking[AsyncImages]):
    add = blocking(AsyncImages.add)
    add_many = blocking(AsyncImages.add_many)
    export = blocking(AsyncImages.export)
    build = blocking(AsyncImages.build)
    list = blocking(AsyncImages.list)
    get = blocking(AsyncImages.get)
    tag = blocking(AsyncImages.tag)
    remove = blocking(AsyncImages.remove)
    prefetch = blocking(AsyncImages.prefetch)
    gc = blocking(AsyncImages.gc)
