"""An image as one tar that is both what `docker save` writes and an OCI layout."""

import asyncio
import contextlib
import datetime
import hashlib
import os
import shutil
import tarfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import IO

from dsec.image_layers import Layers, in_thread
from dsec.sources import OnProgress, archives, bundles, daemon, local_errors, oci
from dsec.sources.importer import node_platform
from dsec.sources.names import DockerName
from dsec_schemas.errors import InvalidRequest
from dsec_schemas.fields import new_id
from dsec_schemas.images import ImageInfo


def _header(name: str, size: int) -> bytes:
    """Always one block."""
    member = tarfile.TarInfo(name)
    member.size = size
    return member.tobuf(tarfile.GNU_FORMAT)


class _Writer:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def add(self, name: str, data: bytes) -> None:
        self._file.write(_header(name, len(data)) + data + bytes(-len(data) % tarfile.BLOCKSIZE))

    def document(self, media_type: str, data: bytes) -> oci.Descriptor:
        self.add(archives.blob_name(digest := oci.digest_of(data)), data)
        return oci.Descriptor(media_type=media_type, digest=digest, size=len(data))

    async def layer(self, pieces: AsyncIterator[bytes]) -> oci.Descriptor:
        """A blob's name is its digest, so the header is written last."""

        def take(piece: bytes) -> None:
            hashed.update(piece)
            self._file.write(piece)

        start, hashed = self._file.tell(), hashlib.sha256()
        self._file.write(bytes(tarfile.BLOCKSIZE))
        async for piece in pieces:
            await asyncio.to_thread(take, piece)
        size, digest = self._file.tell() - start - tarfile.BLOCKSIZE, f"sha256:{hashed.hexdigest()}"
        self._file.seek(start)
        self._file.write(_header(archives.blob_name(digest), size))
        self._file.seek(0, os.SEEK_END)
        return oci.Descriptor(media_type=oci.LAYER, digest=digest, size=size)


async def _write(
    layers: Layers, image: ImageInfo, tag: DockerName | None, file: IO[bytes], progress: OnProgress
) -> None:
    async def pieces(digest: str) -> AsyncIterator[bytes]:
        async with contextlib.aclosing(layers.download(digest)) as download:
            async for piece in download:
                yield piece
                progress(min(file.tell(), image.size), image.size)

    writer, platform = _Writer(file), await node_platform(layers)
    written = {digest: await writer.layer(pieces(digest)) for digest in dict.fromkeys(image.layers)}
    blobs = [written[digest] for digest in image.layers]
    settings = oci.Config(
        os=platform.os,
        architecture=platform.architecture,
        created=datetime.datetime.fromtimestamp(int(image.created), datetime.UTC).isoformat(),
        config=oci.Settings.of(image.config),
        rootfs=oci.RootFs(diff_ids=[blob.digest for blob in blobs]),
    )
    config = writer.document(oci.CONFIG, oci.dump(settings))
    manifest = writer.document(
        oci.MANIFEST, oci.dump(oci.Manifest(media_type=oci.MANIFEST, config=config, layers=blobs))
    )
    manifest.annotations = {oci.FULL_NAME: str(tag), oci.REF_NAME: tag.tag} if tag else None
    saved = archives.Saved(
        config=archives.blob_name(config.digest),
        repo_tags=[str(tag)] if tag else [],
        layers=[archives.blob_name(blob.digest) for blob in blobs],
    )
    writer.add("manifest.json", oci.dump(archives.SavedList([saved])))
    writer.add("index.json", oci.dump(oci.Manifest(media_type=oci.INDEX, manifests=[manifest])))
    writer.add("oci-layout", b'{"imageLayoutVersion":"1.0.0"}')
    file.write(bytes(2 * tarfile.BLOCKSIZE))
    file.flush()
    progress(image.size, image.size)


def _tag(given: str, image: ImageInfo) -> DockerName | None:
    """The name that was given, or else the image's own if Docker allows it."""
    if given:
        if (name := DockerName.parse(given)).digest:
            raise InvalidRequest(f"an exported image gets a tag, not a digest as in {given}")
        return name
    with contextlib.suppress(InvalidRequest):
        name = DockerName.parse(image.name.removeprefix("docker://").removeprefix("docker-daemon:"))
        return None if name.digest else name
    return None


def _copy(source: IO[bytes], target: IO[bytes] | Path) -> None:
    source.seek(0)
    with target.open("wb") if isinstance(target, Path) else contextlib.nullcontext(target) as file:
        shutil.copyfileobj(source, file)
        file.flush()


async def export_image(layers: Layers, image: ImageInfo, target: str | IO[bytes], progress: OnProgress) -> None:
    place: Path | IO[bytes] | None
    if not isinstance(target, str):
        place, given = target, ""
    elif target.startswith("docker-daemon:"):
        place, given = None, target.removeprefix("docker-daemon:")
    elif target.startswith("docker-archive:"):
        place, given = archives.split(target.removeprefix("docker-archive:"))
    elif target and not target.startswith(("docker://", "oci:")):
        place, given = Path(target).expanduser(), ""
    else:
        raise InvalidRequest(f"export to a file, docker-archive:PATH[:NAME] or docker-daemon:[NAME], not to {target!r}")
    tag = _tag(given, image)
    if place is None and tag is None:
        raise InvalidRequest(f"Docker does not allow the name {image.name}; give another, as in docker-daemon:NAME")
    with local_errors():
        if isinstance(place, Path) and place.is_dir():
            raise InvalidRequest(f"{place} is a directory; name the file to write")
        if isinstance(place, Path) and (place.is_file() or not place.exists()):
            draft = (place := place.resolve()).with_name(f".dsec-{new_id()}")
            try:
                with draft.open("wb") as file:
                    await _write(layers, image, tag, file, progress)
                draft.replace(place)
            finally:
                draft.unlink(missing_ok=True)
            return
        with bundles.scratch_file() as scratch:
            await _write(layers, image, tag, scratch, progress)
            await in_thread(lambda: daemon.load(scratch) if place is None else _copy(scratch, place))
