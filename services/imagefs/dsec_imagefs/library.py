"""Making layers and images. Uploads, the built-in image and every importer go through here.

A `holder` is an id that the caller chooses for one import. The layers that it converts or finds are safe
from gc until `put` is called with the same holder, or for six hours.
"""

import asyncio
import contextlib
import hashlib
import json
import os
import sys
from collections.abc import AsyncIterable, AsyncIterator, Callable

from dsec_common.service import background
from dsec_imagefs import builder, chunks, events
from dsec_imagefs.blobs import BlobWriter
from dsec_imagefs.catalog import IMPORT_HOLD, WRITER_SILENCE, Image, image_digest
from dsec_imagefs.erofs import Inode
from dsec_imagefs.erofs.write import serialize
from dsec_imagefs.fetcher import Fetcher
from dsec_imagefs.index import HERE, Index, Row
from dsec_imagefs.log import Log
from dsec_imagefs.remote import Remote
from dsec_imagefs.settings import ImageSettings
from dsec_imagefs.storage import Storage
from dsec_schemas.errors import Error, InfrastructureError, InvalidRequest, NotFound
from dsec_schemas.fields import new_id
from dsec_schemas.images import MAX_LAYERS, Conversion, ImageConfig, ImageInfo, LayerInfo, Step, full_tag
from dsec_schemas.owners import inside_id
from dsec_schemas.subjects import SYSTEM

_MAX_CONFIG = 256 * 1024


def _source_key(conversion: Conversion) -> str | None:
    return conversion.model_dump_json(exclude_defaults=True) if conversion.source else None


class Library:
    def __init__(self, settings: ImageSettings, log: Log, remote: Remote, fetcher: Fetcher, storage: Storage) -> None:
        self._storage = storage
        self._settings, self._log, self._remote, self._fetcher = settings, log, remote, fetcher
        self._empty = settings.node_dir / "empty"
        self._empty.mkdir(exist_ok=True)
        places = max(8, len(os.sched_getaffinity(0)))
        self._builders = asyncio.Semaphore(places)
        self._imports = asyncio.Semaphore(places - 2)
        """An import keeps its builder for a whole download, so some are kept for adds, snapshots and build steps."""

    async def find(self, project: str, holder: str, source: str) -> LayerInfo | None:
        """The layer that this project made of the tar with this digest, if it has one."""
        return await self._find(project, holder, _source_key(Conversion(source=source)) or "")

    async def step(self, project: str, request: Step) -> LayerInfo | None:
        """The build cache. An entry lasts as long as its layer."""
        key = f"step {request.key}"
        if request.layer:
            held = events.Held(holder=request.holder, layers=[request.layer], seconds=IMPORT_HOLD, source=key)
            await self._log.append(project, held)
        return await self._find(project, request.holder, key)

    async def _find(self, project: str, holder: str, key: str) -> LayerInfo | None:
        catalog = await self._log.current()
        layer = catalog.sound(catalog.projects[project].sources.get(key))
        if not layer:
            return None
        try:
            await self._log.append(project, events.Held(holder=holder, layers=[layer.digest], seconds=IMPORT_HOLD))
        except NotFound:
            return None
        return layer.info

    async def convert(self, project: str, holder: str, tar: AsyncIterable[bytes], how: Conversion) -> LayerInfo:
        """Make a layer of a tar, which is not read until a builder is free. Raises `InvalidRequest` for a bad one."""
        job = builder.Job(self._settings.max_layer_size, how.at, how.owner, how.whiteouts, how.source)
        turn = self._imports if how.source else contextlib.nullcontext()
        async with turn, self._builders, self._writing(project, holder) as writer:
            blobs = BlobWriter(writer, await self._log.current(), self._remote, self._fetcher)
            try:
                metadata, report = await self._build(job, tar, blobs, await self._storage.gauge(project))
                layer = await self._store(writer, await blobs.finish(), metadata, blobs.hooks, report)
            except BaseException:
                background(self._discard(blobs))
                raise
            written = events.Written(writer=writer, holder=holder, layer=layer, source=_source_key(how))
            async with self._storage.taking(
                project, 0 if self._log.catalog.owns(project, layer.digest) else layer.size
            ):
                await self._log.append(project, written)
        return layer.info.model_copy(update={"notes": list(report.notes)})

    async def generate(self, root: Inode) -> str:
        """A layer of the platform's own, without file data. Every project may use it, and gc leaves it."""
        metadata = chunks.pack_metadata(*serialize(root, 1))
        digest = Index.of([], metadata).digest
        if not (self._log.catalog.sound(digest) and self._log.catalog.owns(SYSTEM, digest)):
            async with self._writing(SYSTEM, digest) as writer:
                layer = await self._store(writer, [], metadata, [], builder.Report())
                await self._log.append(SYSTEM, events.Written(writer=writer, holder=digest, layer=layer))
        return digest

    async def put(self, project: str, holder: str, name: str, layers: list[str], config: ImageConfig) -> ImageInfo:
        """Tag the image made of these layers, lowest first. A repeat with the same holder changes nothing."""
        if len(set(layers)) > MAX_LAYERS:
            raise InvalidRequest(f"the image {name} has {len(set(layers))} layers; the limit is {MAX_LAYERS}")
        if len(config.model_dump_json().encode()) > _MAX_CONFIG:
            raise InvalidRequest(f"the config of {name} has more than {_MAX_CONFIG:,} bytes")
        if config.user:
            parts = [str(inside_id(int(part))) if part.isdecimal() else part for part in config.user.split(":")]
            config = config.model_copy(update={"user": ":".join(parts)})
        name, digest = full_tag(name), image_digest(layers, config)
        tagged = events.Tagged(id=f"{holder} {name} {digest}", holder=holder, name=name, layers=layers, config=config)
        await self._log.append(project, tagged)
        catalog = self._log.catalog
        return catalog.info(
            name, catalog.projects[project].images.get(digest) or Image(digest, layers, config, tagged.at)
        )

    @contextlib.asynccontextmanager
    async def _writing(self, project: str, holder: str) -> AsyncIterator[str]:
        """Keeps gc from the writer's objects, and from any that it may reuse."""

        async def renew() -> None:
            while True:
                await asyncio.sleep(WRITER_SILENCE / 10)
                with contextlib.suppress(Error):
                    await self._log.append(project, events.Writing(writer=writer, node=self._settings.node))

        async def give_up() -> None:
            with contextlib.suppress(Error):
                await self._log.append(project, events.Written(writer=writer, holder=holder))

        writer = new_id()
        await self._log.append(project, events.Writing(id=writer, writer=writer, node=self._settings.node))
        renewing = background(renew())
        try:
            yield writer
        except BaseException:
            background(give_up())
            raise
        finally:
            renewing.cancel()

    async def _build(
        self, job: builder.Job, tar: AsyncIterable[bytes], blobs: BlobWriter, require: Callable[[int], None]
    ) -> tuple[list[chunks.Chunk], builder.Report]:
        process = await asyncio.create_subprocess_exec(
            *[sys.executable, "-P", "-m", "dsec_imagefs.builder", json.dumps(job), str(self._empty)],
            env={name: value for name, value in os.environ.items() if name.startswith("PYTHON")},
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            limit=2**20,
        )
        assert process.stdin and process.stdout
        feeding = asyncio.create_task(_feed(tar, process.stdin))
        collecting = asyncio.create_task(_collect(process.stdout, blobs, require))
        try:
            await asyncio.wait([feeding, collecting], return_when=asyncio.FIRST_COMPLETED)
            if feeding.done():
                feeding.result()  # the source's own failure explains more than the builder's
            return await collecting
        finally:
            feeding.cancel()
            collecting.cancel()
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            process.stdin.close()
            await asyncio.gather(feeding, collecting, process.stdout.read(), return_exceptions=True)

    async def _store(
        self, writer: str, rows: list[Row], metadata: list[chunks.Chunk], hooks: list[int], report: builder.Report
    ) -> events.Layer:
        index = Index.of(rows, metadata)
        if known := self._log.catalog.sound(index.digest):
            return known
        key = f"{writer}.index"
        await self._remote.put(key, index.data)
        self._fetcher.remember(key, index)
        return events.Layer(
            digest=index.digest,
            size=index.start(index.count),
            index=key,
            index_size=len(index.data),
            index_sha256=hashlib.sha256(index.data).hexdigest(),
            blobs=[blob for blob in index.blobs if blob != HERE],
            hooks=hooks,
            opaque=report.opaque,
            notes=list(report.notes),
        )

    async def _discard(self, blobs: BlobWriter) -> None:
        with contextlib.suppress(Error):  # gc takes what is left
            await blobs.settle()
        with contextlib.suppress(Error):
            for key in blobs.keys:
                await self._remote.delete(key)


async def _feed(tar: AsyncIterable[bytes], pipe: asyncio.StreamWriter) -> None:
    async for piece in tar:
        try:
            pipe.write(piece)
            await pipe.drain()
        except (ConnectionError, RuntimeError):  # the builder has ended, and its report says why
            return
    pipe.close()


async def _collect(
    pipe: asyncio.StreamReader, blobs: BlobWriter, require: Callable[[int], None]
) -> tuple[list[chunks.Chunk], builder.Report]:
    metadata, total = [], 0
    while True:
        try:
            kind, chunk_id, size, length = builder.RECORD.unpack(await pipe.readexactly(builder.RECORD.size))
            body = await pipe.readexactly(length)
        except asyncio.IncompleteReadError:
            raise InfrastructureError("the layer builder died; the imagefs log may say why") from None
        if kind == builder.DATA:
            require(total := total + size)
            await blobs.add(chunks.Chunk(chunk_id, size, body))
        elif kind == builder.METADATA:
            metadata.append(chunks.Chunk(chunk_id, size, body))
        elif (report := builder.Report(*json.loads(body))).refusal:
            raise InvalidRequest(f"cannot make a layer of the archive: {report.refusal}")
        else:
            return metadata, report
