"""How the SDK and the services reach the bus: its servers, whom to trust, and the login."""

import asyncio
import functools
import logging
import ssl
from pathlib import Path
from typing import Any

from nats.aio.client import Client
from nats.aio.transport import TcpTransport

from dsec_schemas.errors import InvalidRequest

FAREWELL = 1.0


def servers(url: str) -> list[str]:
    """`DSEC_URL` lists one server, or several with commas between."""
    return [server for part in url.split(",") if (server := part.strip())]


def tls(url: str, ca: str | None) -> ssl.SSLContext | None:
    """None unless a server is `tls://`. `ca` is PEM text or the path of a PEM file; without it the system decides."""
    return _context(ca or None) if any(server.lower().startswith("tls://") for server in servers(url)) else None


def _is_news(record: logging.LogRecord) -> bool:
    """asyncio warns whenever nats-py closes a TLS connection."""
    return not str(record.msg).startswith("returning true from eof_received()")


@functools.lru_cache(8)
def _context(ca: str | None) -> ssl.SSLContext:
    logging.getLogger("asyncio").addFilter(_is_news)
    if ca is None:
        return ssl.create_default_context()
    try:
        text = ca if "-----BEGIN" in ca else Path(ca).expanduser().read_text("utf-8-sig")
        if "-----BEGIN" not in text:
            raise ValueError("it holds no certificate")
        return ssl.create_default_context(cadata=text.encode("ascii", "ignore").decode())
    except (OSError, ValueError) as error:
        raise InvalidRequest(f"DSEC_CA must be a PEM certificate, or the path of one: {error}") from None


def login(jwt: str) -> dict[str, Any]:
    """nats-py's options for a bearer's JWT, which needs no signature."""
    return {"user_jwt_cb": jwt.encode, "signature_cb": lambda _: b""}


def fail_over_quickly(client: Client) -> None:
    """Once connected: on losing this server, try the others first."""
    client.options["dont_randomize"] = True  # the list was shuffled once, and the present server is its last


async def _wait_closed(transport: TcpTransport) -> None:
    """Before it tries another server, nats-py would wait 30 s or more for a silent one to agree to the end of TLS."""
    if writer := transport._io_writer:
        closing = asyncio.ensure_future(writer.wait_closed())
        closing.add_done_callback(lambda _: closing.cancelled() or closing.exception())
        if (await asyncio.wait([closing], timeout=FAREWELL))[1]:
            writer.transport.abort()


setattr(TcpTransport, "wait_closed", _wait_closed)  # noqa: B010
