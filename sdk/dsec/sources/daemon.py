"""`docker-daemon:NAME`: an image in the Docker engine that the caller's `docker` command talks to."""

import asyncio
import contextlib
import functools
import os
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator
from typing import IO, Any

import docker
import requests
import urllib3
from docker.context import ContextAPI
from docker.utils import config as docker_config, kwargs_from_env

from dsec.image_layers import in_thread
from dsec.sources import Blob, Source, archives, bundles, oci
from dsec_schemas.errors import InfrastructureError, InvalidRequest, NotFound, PermissionDenied
from dsec_schemas.wire import CHUNK

_SILENCE = 1800
"""Docker writes a whole image to its own disk before it sends the first byte."""


@contextlib.contextmanager
def _errors() -> Iterator[None]:
    try:
        yield
    except docker.errors.APIError as error:
        kind = NotFound if error.status_code == 404 else InvalidRequest if error.is_client_error() else None
        raise (kind or InfrastructureError)(f"Docker says: {error.explanation}") from None
    except (docker.errors.DockerException, requests.RequestException, urllib3.exceptions.HTTPError) as error:
        if "PermissionError" in str(error):
            raise PermissionDenied("this user may not talk to the Docker daemon; join the group `docker`") from None
        raise InfrastructureError(
            f"no Docker daemon answers; is it running, and DOCKER_HOST right? ({error})"
        ) from None


def _connect() -> Any:
    options = kwargs_from_env()
    if "base_url" not in options:
        name = os.environ.get("DOCKER_CONTEXT") or docker_config.load_general_config().get("currentContext")
        if name and (context := ContextAPI.get_context(name)):
            options = {"base_url": context.Host, "tls": context.TLSConfig or False}
    return docker.APIClient(timeout=_SILENCE, **options)


def _save(image_id: str) -> Generator[bytes, None, None]:
    with _errors(), _connect() as api:
        yield from api.get_image(image_id, CHUNK)


def _inspect(name: str) -> tuple[str, int, oci.Config]:
    with _errors(), _connect() as api:
        found = api.inspect_image(name)
    rootfs = oci.RootFs(diff_ids=found["RootFS"].get("Layers"))
    settings = oci.Settings.model_validate(found.get("Config") or {})
    config = oci.Config(os=found["Os"], architecture=found["Architecture"], config=settings, rootfs=rootfs)
    return found["Id"], found.get("Size") or 0, config


@contextlib.asynccontextmanager
async def open_daemon(name: str, platform: oci.Platform) -> AsyncIterator[Source]:
    """Docker hands out only whole images, so it is asked for one only when a layer is missing."""

    async def read(diff_id: str) -> AsyncGenerator[bytes, None]:
        async with saving:
            if not saved:
                await bundles.spool(_save(image_id), copy := stack.enter_context(bundles.scratch_file()))
                source = await asyncio.to_thread(lambda: archives.read_saved(bundles.Tar(copy), "@0", platform))
                saved.update((blob.diff_id, blob) for blob in source.blobs)
        async with contextlib.aclosing(saved[diff_id].read()) as pieces:
            async for piece in pieces:
                yield piece

    if not name:
        raise InvalidRequest("the image's name is missing")
    image_id, size, config = await in_thread(lambda: _inspect(name))
    diff_ids = config.check(platform, len(config.rootfs.diff_ids or ()))
    saved: dict[str, Blob] = {}
    saving = asyncio.Lock()
    with contextlib.ExitStack() as stack:
        blobs = [Blob(diff_id, size // len(diff_ids), functools.partial(read, diff_id)) for diff_id in diff_ids]
        yield Source(config.ours(), blobs)


def load(archive: IO[bytes]) -> None:
    """Like `docker load`. Blocks."""
    with _errors(), _connect() as api:
        for line in api.load_image(bundles.section(archive.fileno(), 0, archive.seek(0, os.SEEK_END))):
            if "error" in line:
                raise InvalidRequest(f"Docker says: {line['error']}")
