"""The FUSE process's end of its socket."""

import asyncio
import time
from collections import Counter
from pathlib import Path

from dsec_common import layer_health
from dsec_imagefs.fuse import ANSWER, HELLO, INDEX, REQUEST, USED, WANT

_STALL = 0.1
"""A read that waits this long is stalled. Stalls that are closer together than this count as one."""
_RESTART = 60
"""How long reads wait for a fetcher."""


class Unavailable(Exception):
    """The bytes cannot be had. The text says why."""


class Link:
    def __init__(self, node_dir: Path) -> None:
        self._node_dir = node_dir
        self._writer: asyncio.StreamWriter | None = None
        self._wanted: dict[tuple[bytes, int], asyncio.Future[bytes | str]] = {}
        self._used = bytearray()
        self._stalled: Counter[bytes] = Counter()
        self._stalls: dict[bytes, tuple[float, float]] = {}
        self._alone_since = time.monotonic()

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._writer = writer
        writer.write(HELLO + b"".join(REQUEST.pack(WANT, *key) for key in self._wanted))
        try:
            while True:
                layer, number, success, length = ANSWER.unpack(await reader.readexactly(ANSWER.size))
                data = await reader.readexactly(length)
                self._settle((layer, number), data if success else data.decode(errors="replace"))
        except (asyncio.IncompleteReadError, OSError):
            writer.close()
        if self._writer is writer:
            self._writer, self._alone_since = None, time.monotonic()
            # The fetcher itself opens layers, and cannot finish dying while its open waits here.
            for key in [key for key in self._wanted if key[1] == INDEX]:
                self._settle(key, "the fetcher is restarting")

    async def want(self, layer: bytes, number: int) -> bytes:
        key = layer, number
        if key not in self._wanted:
            if number == INDEX and not self._writer:
                raise Unavailable("the fetcher is restarting")
            self._wanted[key] = asyncio.get_running_loop().create_future()
            self._send(REQUEST.pack(WANT, *key))
        answer = self._wanted[key]
        await asyncio.wait([answer], timeout=_STALL)
        if not answer.done():
            await self._stall(key, answer)
        if isinstance(outcome := answer.result(), str):
            raise Unavailable(outcome)
        return outcome

    def used(self, layer: bytes, number: int) -> None:
        if not self._used:
            asyncio.get_running_loop().call_later(0.005, self._send)
        self._used += REQUEST.pack(USED, layer, number)

    def _send(self, request: bytes = b"") -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(bytes(self._used) + request)
        self._used.clear()

    def _settle(self, key: tuple[bytes, int], outcome: bytes | str) -> None:
        if answer := self._wanted.pop(key, None):
            answer.set_result(outcome)

    async def _stall(self, key: tuple[bytes, int], answer: asyncio.Future[bytes | str]) -> None:
        layer = key[0]
        self._stalled[layer] += 1
        if self._stalled[layer] == 1:
            start, end = self._stalls.get(layer, (0, 0))
            began = time.time() - _STALL
            self._stalls[layer] = start if began - end < _STALL else began, end
            layer_health.mark_stalled(self._node_dir, layer.hex(), self._stalls[layer][0])
        while not answer.done():
            await asyncio.wait([answer], timeout=1)
            if not self._writer and time.monotonic() > self._alone_since + _RESTART:
                self._settle(key, f"this node's imagefs service has been down for over {_RESTART} s")
        self._stalled[layer] -= 1
        if not self._stalled[layer]:
            self._stalls[layer] = self._stalls[layer][0], time.time()
            layer_health.mark_stalled(self._node_dir, layer.hex(), *self._stalls[layer])
