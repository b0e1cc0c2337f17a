"""This node's layer mounts, and the FUSE process beneath them."""

import asyncio
import logging
import os
import socket
import subprocess
import sys
import time
from collections.abc import Collection

from dsec_common.service import background
from dsec_imagefs import kernel
from dsec_imagefs.fetcher import Fetcher
from dsec_imagefs.fuse import ANSWER, HELLO, INDEX, REQUEST, WANT
from dsec_imagefs.readahead import ReadAhead
from dsec_imagefs.settings import ImageSettings
from dsec_schemas.errors import Error, InfrastructureError

log = logging.getLogger(__name__)


class Mounts:
    def __init__(self, settings: ImageSettings, fetcher: Fetcher, ahead: ReadAhead) -> None:
        self._settings, self._fetcher, self._ahead = settings, fetcher, ahead
        self._mounting: dict[str, asyncio.Task[None]] = {}
        self._ready = asyncio.Event()
        self._process: subprocess.Popen[bytes] | None = None
        self.used: dict[str, float] = {}
        """The mounted layers, and when each was last known to be needed."""
        settings.node_dir.mkdir(0o700, parents=True, exist_ok=True)
        settings.layer_dir.mkdir(exist_ok=True)
        # By descriptor, because a socket's path has at most 107 bytes.
        self._socket = f"/proc/self/fd/{os.open(settings.node_dir, os.O_PATH)}/fuse.sock"

    async def start(self) -> None:
        background(self._attend(), vital=True)
        await self._ready.wait()

    async def mount(self, layers: Collection[str]) -> None:
        await self._ready.wait()
        for digest in layers:
            if digest not in self._mounting and not os.path.ismount(self._settings.layer_dir / digest):
                self._mounting[digest] = asyncio.create_task(self._mount(digest))
        await asyncio.gather(*(self._mounting[digest] for digest in layers if digest in self._mounting))
        self.used.update(dict.fromkeys(layers, time.monotonic()))

    def unmount(self, digest: str) -> None:
        kernel.detach(self._settings.layer_dir / digest)
        self.used.pop(digest, None)
        self._ahead.unmounted(digest)

    async def _mount(self, digest: str) -> None:
        target = self._settings.layer_dir / digest
        try:
            self._ahead.mounted(digest, await self._fetcher.index(digest))
            target.mkdir(exist_ok=True)
            await asyncio.to_thread(kernel.mount_erofs, self._settings.image_dir / digest, target)
        except OSError as error:
            raise InfrastructureError(f"cannot mount layer {digest[:12]}: {error}; see `dsec doctor`") from None
        finally:
            del self._mounting[digest]

    async def _attend(self) -> None:
        """Answer the FUSE process, be it an earlier fetcher's, and replace it when it dies."""
        while True:
            try:
                reader, writer = await self._connect()
            except OSError:
                await self._replace()
                reader, writer = await self._connect()
            await asyncio.to_thread(
                kernel.widen_fuse_queue, self._settings.image_dir, self._settings.node_dir / "fusectl"
            )
            self.used = {path.name: time.monotonic() for path in self._settings.layer_dir.iterdir()}
            self._ready.set()
            try:
                while True:
                    kind, layer, number = REQUEST.unpack(await reader.readexactly(REQUEST.size))
                    background(
                        self._answer(writer, layer, number) if kind == WANT else self._ahead.hit(layer.hex(), number)
                    )
            except (asyncio.IncompleteReadError, OSError):
                log.error("the FUSE process has died, and this node's sandboxes with it")
            self._ready.clear()
            writer.close()

    async def _connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        reader, writer = await asyncio.open_unix_connection(self._socket)
        if await reader.read(1) != HELLO:
            writer.close()
            raise ConnectionResetError("the FUSE process has ended; its log says why")
        return reader, writer

    async def _replace(self) -> None:
        settings = self._settings
        await asyncio.gather(*self._mounting.values(), return_exceptions=True)
        for path in settings.layer_dir.iterdir():
            self.unmount(path.name)
        kernel.detach(settings.image_dir)
        settings.image_dir.mkdir()
        (settings.node_dir / "fusectl").mkdir(exist_ok=True)
        (settings.node_dir / "fuse.sock").unlink(missing_ok=True)
        if self._process:
            await asyncio.to_thread(self._process.wait)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(self._socket)
            listener.listen()
            arguments = map(str, [settings.node_dir, settings.image_dir, settings.cache_dir, listener.fileno()])
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "dsec_imagefs.fuse", *arguments],
                env={name: value for name, value in os.environ.items() if name.startswith("PYTHON")},
                stdin=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )

    async def _answer(self, writer: asyncio.StreamWriter, layer: bytes, number: int) -> None:
        try:
            if number == INDEX:
                success, data = True, (await self._fetcher.index(layer.hex())).data
            else:
                success, data = True, await self._ahead.missed(layer.hex(), number)
        except Exception as error:
            log.error("layer %s: %s", layer.hex(), error, exc_info=not isinstance(error, Error))
            success, data = False, str(error).encode(errors="replace")
        if not writer.is_closing():
            writer.writelines([ANSWER.pack(layer, number, success, len(data)), data])
