"""Carrying one connection's bytes, and reading which host its first bytes ask for."""

import asyncio
import contextlib
import re
import socket
import ssl
import sys
from collections.abc import Callable

from dsec_nodeagent.network.devices import BUFFER
from dsec_nodeagent.network.stack import flushed

MAX_GREETING = 1 << 16
LAST_WORDS = 0.2
_TLS_HANDSHAKE = b"\x16\x03"
_REQUEST = re.compile(rb"(GET|HEAD|POST|PUT|PATCH|DELETE|OPTIONS) /")
_HOST = re.compile(rb"^host:[ \t]*([^\s:]+)", re.IGNORECASE | re.MULTILINE)

_seen: list[str] = []
_reader = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
_reader.sni_callback = lambda _, name, __: _seen.append(name) if name else None


def _seen_in_error(unraisable: "sys.UnraisableHookArgs") -> None:
    """`ssl` has no other way to report a name that is not ASCII, and by default each would go in the node's log."""
    if isinstance(unraisable.exc_value, UnicodeDecodeError):
        _seen.append(unraisable.exc_value.object.decode("latin-1"))


def hosts_asked_for(greeting: bytes) -> list[str] | None:
    """The server name of TLS or the `Host` of HTTP. None if more must come first."""
    if greeting and _TLS_HANDSHAKE.startswith(greeting[:2]):
        _seen.clear()
        incoming = ssl.MemoryBIO()
        incoming.write(greeting)
        usual, sys.unraisablehook = sys.unraisablehook, _seen_in_error
        try:  # it has no certificate, so it gives up once it has read the hello
            _reader.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True).do_handshake()
        except ssl.SSLWantReadError:
            return None
        except ssl.SSLError:
            pass
        finally:
            sys.unraisablehook = usual
        names = _seen
    elif _REQUEST.match(greeting):
        if not (end := re.search(rb"\n\r?\n", greeting)):
            return None
        names = [name.decode("latin-1") for name in _HOST.findall(greeting, 0, end.start())]
    else:
        names = []
    return [name.lower().removesuffix(".") for name in names]


async def _greeting(source: socket.socket, vet: Callable[[str], None]) -> bytes:
    greeting = b""
    while block := await asyncio.get_running_loop().sock_recv(source, MAX_GREETING):
        if (names := hosts_asked_for(greeting := greeting + block)) is not None:
            for name in names:
                vet(name)
            return greeting
        if len(greeting) > MAX_GREETING:
            raise ConnectionAbortedError
        await asyncio.sleep(0.005)  # each piece has all of it read again
    return b""


async def _copy(source: socket.socket, target: socket.socket, vet: Callable[[str], None] | None = None) -> None:
    loop = asyncio.get_running_loop()
    block = await (_greeting(source, vet) if vet else loop.sock_recv(source, BUFFER))
    while block:
        await loop.sock_sendall(target, block)
        del block  # an idle connection holds none
        block = await loop.sock_recv(source, BUFFER)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)


async def relay(inner: socket.socket, outer: socket.socket, vet: Callable[[str], None]) -> None:
    """Until both sides have closed, or one has failed. `vet` raises to keep the first bytes from going out."""
    sending = asyncio.ensure_future(_copy(inner, outer, vet))
    receiving = asyncio.ensure_future(_copy(outer, inner))
    try:
        await asyncio.gather(sending, receiving)
    except OSError:  # a server may answer and reset at once, and its answer is still to arrive
        with contextlib.suppress(OSError):
            async with asyncio.timeout(LAST_WORDS):
                await asyncio.wait([receiving])
                await flushed(inner)
        raise
    finally:
        sending.cancel()
        receiving.cancel()
        await asyncio.gather(sending, receiving, return_exceptions=True)
