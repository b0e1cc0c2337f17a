"""`docker-archive:PATH[:NAME]`, as `docker save` writes it, and `oci:PATH[:NAME]`, a layout in a directory or a tar."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, AsyncIterator
from pathlib import Path

from pydantic import RootModel

from dsec.image_layers import read_ahead
from dsec.sources import Blob, Source, bundles, oci
from dsec.sources.bundles import Bundle
from dsec.sources.names import DockerName
from dsec_schemas.errors import InvalidRequest, NotFound


class Saved(oci.PascalCase):
    """One image in an archive."""

    config: str
    repo_tags: list[str] | None = None
    layers: list[str] | None = None


class SavedList(RootModel[list[Saved]]):
    """An archive's `manifest.json`."""


def blob_name(digest: str) -> str:
    return f"blobs/{digest.replace(':', '/')}"


def split(text: str) -> tuple[Path, str]:
    """The path and the name after it. A path that exists may hold colons itself."""
    ends = [end for end, letter in enumerate(f"{text}:") if letter == ":"]
    end = next((end for end in reversed(ends) if end and Path(text[:end]).expanduser().exists()), ends[0])
    if not end:
        raise InvalidRequest("the path is missing")
    return Path(text[:end]).expanduser(), text[end + 1 :]


def _document(bundle: Bundle, name: str) -> bytes:
    if bundle.size(name) > oci.MAX_DOCUMENT:
        raise InvalidRequest(f"{name[:200]} has more than {oci.MAX_DOCUMENT:,} bytes")
    return b"".join(bundle.pieces(name))


def _stream(bundle: Bundle, name: str) -> AsyncGenerator[bytes, None]:
    return read_ahead(bundle.pieces(name))


def _same(name: str, wanted: str) -> bool:
    with contextlib.suppress(InvalidRequest):
        return name == wanted or DockerName.parse(name) == DockerName.parse(wanted)
    return False


def _pick(names: list[list[str]], wanted: str) -> list[int]:
    """The positions of the entries that `NAME` or `@POSITION` stands for. Without either, all must be one image."""
    if wanted:
        found = [n for n, own in enumerate(names) if wanted == f"@{n}" or any(_same(name, wanted) for name in own)]
    else:
        found = list(range(len(names))) if all(own == names[0] for own in names) else []
    if not found:
        listed = ", ".join(own[0] if own else f"@{n}" for n, own in enumerate(names))[:500] or "nothing"
        if wanted:
            raise NotFound(f"it has no image {wanted!r}, only {listed}")
        raise InvalidRequest(f"name one of its images after the path and a colon: {listed}")
    return found


def read_saved(bundle: Bundle, wanted: str, platform: oci.Platform) -> Source:
    entries = oci.parse(SavedList, _document(bundle, "manifest.json"), "manifest.json").root
    names = [[*(entry.repo_tags or ()), f"@{position}"] for position, entry in enumerate(entries)]
    entry = entries[_pick(names, wanted)[0]]
    config, layers = oci.parse(oci.Config, _document(bundle, entry.config), "the config"), entry.layers or []
    pairs = zip(config.check(platform, len(layers)), layers, strict=True)
    blobs = [Blob(diff_id, bundle.size(name), functools.partial(_stream, bundle, name)) for diff_id, name in pairs]
    return Source(config.ours(), blobs)


class _Layout:
    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle

    async def document(self, descriptor: oci.Descriptor, *, manifest: bool) -> bytes:
        return await asyncio.to_thread(_document, self._bundle, blob_name(descriptor.digest))

    def blob(self, descriptor: oci.Descriptor) -> AsyncGenerator[bytes, None]:
        return _stream(self._bundle, blob_name(descriptor.digest))


async def _tar(path: Path, stack: contextlib.ExitStack) -> Bundle:
    return await asyncio.to_thread(bundles.Tar, await bundles.seekable(path, stack))


@contextlib.asynccontextmanager
async def open_archive(reference: str, platform: oci.Platform) -> AsyncIterator[Source]:
    path, wanted = split(reference)
    with contextlib.ExitStack() as stack:
        yield await asyncio.to_thread(read_saved, await _tar(path, stack), wanted, platform)


@contextlib.asynccontextmanager
async def open_layout(reference: str, platform: oci.Platform) -> AsyncIterator[Source]:
    path, wanted = split(reference)
    with contextlib.ExitStack() as stack:
        bundle = bundles.Directory(path) if path.is_dir() else await _tar(path, stack)
        entries = oci.parse(oci.Manifest, _document(bundle, "index.json"), "index.json").manifests or []
        notes = [entry.annotations or {} for entry in entries]
        names = [[own[key] for key in (oci.FULL_NAME, oci.REF_NAME) if key in own] for own in notes]
        index = oci.Manifest(manifests=[entries[position] for position in _pick(names, wanted)])
        yield await oci.read_image(_Layout(bundle), index, platform)
