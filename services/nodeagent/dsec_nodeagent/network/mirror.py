"""PyPI as a sandbox sees it. A file is found through its package's page, so no URL of the sandbox's is fetched."""

import asyncio
import contextlib
import html
import logging
import re
import socket
from collections.abc import Callable
from urllib.parse import quote, unquote

import h11
import urllib3

from dsec_nodeagent.network.devices import BUFFER, ROUTER
from dsec_nodeagent.network.index import File, Index
from dsec_nodeagent.network.outside import FETCHES, Share
from dsec_schemas.network import Hiding, package_name

log = logging.getLogger(__name__)

PORT = 80
URL = f"http://{ROUTER}/simple/"
ENV = {"PIP_INDEX_URL": URL, "PIP_TRUSTED_HOST": ROUTER, "UV_DEFAULT_INDEX": URL, "UV_INDEX_URL": URL}
MAX_ANSWERS = 32
"""Under way at once, for each sandbox. Each holds a page or a block in memory."""

_PATH = re.compile(r"/simple/([A-Za-z0-9][A-Za-z0-9._-]{0,200})(?:/([^/?]*))?(?:\?.*)?")
_METADATA = ".metadata"


def page(package: str, files: list[File]) -> bytes:
    lines = ["<!DOCTYPE html><html><body>"]
    for file in files:
        attributes = {
            "href": f"/simple/{package}/{quote(file.name)}" + (f"#{file.hash}" if file.hash else ""),
            "data-requires-python": file.requires_python,
            "data-yanked": file.yanked,
            "data-core-metadata": file.metadata,
            "data-upload-time": file.uploaded.isoformat() if file.uploaded else None,
        }
        text = " ".join(f'{name}="{html.escape(value)}"' for name, value in attributes.items() if value is not None)
        lines.append(f"<a {text}>{html.escape(file.name)}</a><br>")
    return "\n".join([*lines, "</body></html>"]).encode()


class Customer:
    """What one sandbox's connections share."""

    def __init__(self, index: Index, report: Callable[[str], None]) -> None:
        self.index, self.report = index, report
        self.share, self.turns = Share(FETCHES), asyncio.Semaphore(MAX_ANSWERS)


class Session:
    """One connection."""

    def __init__(self, peer: socket.socket, customer: Customer, hiding: Hiding) -> None:
        self._peer, self._hiding, self._turns = peer, hiding, customer.turns
        self._index, self._share, self._report = customer.index, customer.share, customer.report
        self._http = h11.Connection(h11.SERVER)
        self._method = "GET"

    async def serve(self) -> None:
        with contextlib.suppress(h11.ProtocolError):
            while isinstance(request := await self._next(), h11.Request):
                if not isinstance(await self._next(), h11.EndOfMessage):
                    return
                async with self._turns:
                    await self._answer(request)
                self._http.start_next_cycle()

    async def _next(self) -> object:
        while (event := self._http.next_event()) is h11.NEED_DATA:
            self._http.receive_data(await asyncio.get_running_loop().sock_recv(self._peer, 1 << 14))
        await asyncio.sleep(0)  # requests that came together take turns with other sandboxes
        return event

    async def _send(self, event: h11.Event) -> None:
        await asyncio.get_running_loop().sock_sendall(self._peer, self._http.send(event) or b"")

    async def _reply(self, status: int, body: bytes, kind: str = "text/plain") -> None:
        headers = [("Content-Type", f"{kind}; charset=utf-8"), ("Content-Length", str(len(body)))]
        await self._send(h11.Response(status_code=status, headers=[*headers, ("Cache-Control", "no-store")]))
        if self._method != "HEAD":
            await self._send(h11.Data(data=body))
        await self._send(h11.EndOfMessage())

    async def _answer(self, request: h11.Request) -> None:
        self._method, path = request.method.decode(), _PATH.fullmatch(request.target.decode("latin-1"))
        try:
            if not (path and self._method in ("GET", "HEAD") and await self._give(package_name(path[1]), path[2])):
                await self._reply(404, b"not found\n")
        except (OSError, urllib3.exceptions.HTTPError) as error:
            if self._http.our_state is not h11.SEND_RESPONSE:
                raise ConnectionAbortedError from None
            log.warning("the package index failed: %s", re.sub(r"://[^/@ ]*@", "://", str(error)))
            await self._reply(502, b"the node cannot read the package index\n")

    async def _give(self, package: str, wanted: str | None) -> bool:
        if package in self._hiding.packages:
            self._report(f"the package {package}: the rules hide it")
            return False
        files = await self._share.run(lambda: self._index.files(package))
        if not wanted:
            if shown := [file for file in files if file.shown(self._hiding)]:
                await self._reply(200, await self._share.run(lambda: page(package, shown)), "text/html")
            return bool(shown)
        name = unquote(wanted)
        if not (file := next((file for file in files if file.name == name.removesuffix(_METADATA)), None)):
            return False
        if not file.shown(self._hiding):
            self._report(f"the file {file.name}: the rules hide it")
            return False
        return await self._pass_on(file.url + _METADATA * name.endswith(_METADATA))

    async def _pass_on(self, url: str) -> bool:
        response = await self._share.run(lambda: self._index.open(url, self._method))
        try:
            if response.status_code == 404:
                return False
            response.raise_for_status()
            kept = ("Content-Length", "Content-Type", "Content-Encoding")
            headers = [(name, response.headers[name]) for name in kept if name in response.headers]
            await self._send(h11.Response(status_code=200, headers=headers))
            while block := await self._share.run(lambda: response.raw.read(4 * BUFFER, decode_content=False)):
                await self._send(h11.Data(data=block))
            await self._send(h11.EndOfMessage())
        finally:
            with contextlib.suppress(ValueError, RuntimeError, OSError):
                response.raw.shutdown()  # or closing would wait for a thread that is still reading
            asyncio.get_running_loop().run_in_executor(None, response.close)
        return True
