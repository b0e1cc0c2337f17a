"""The gateway's port. An idle gateway has loaded only this module, so it uses the standard library alone."""

import contextlib
import os
import random
import socket
import sys

from dsec_schemas.gateway import URL_FILE

PORTS = range(30000, 32768)
"""Above the bus's ports, and below the ephemeral range, where an outgoing connection could take it in a restart."""
BACKLOG = 4096
EVERYWHERE = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def _bind(host: str, ports: list[int]) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in ports:
        try:
            return socket.create_server((host, port), family=family, backlog=BACKLOG)
        except (OSError, OverflowError) as error:
            cause = error
    sys.exit(f"cannot listen on {host}: {cause}; see DSEC_GATEWAY_HOST and DSEC_GATEWAY_PORT")


def _remembered(path: str) -> list[int]:
    with contextlib.suppress(OSError, ValueError), open(path) as file:
        return [int(file.read().rpartition(":")[2])]
    return []


def _publish(path: str, url: str) -> None:
    draft = f"{path}.new"
    with contextlib.suppress(FileNotFoundError):
        os.unlink(draft)
    with open(draft, "x") as file:
        file.write(f"{url}\n")
    os.replace(draft, path)


def listen() -> socket.socket:
    """A home keeps its port, unless something else has taken it."""
    host = os.environ.get("DSEC_GATEWAY_HOST") or "127.0.0.1"
    chosen = os.environ.get("DSEC_GATEWAY_PORT", "").strip()
    if chosen and not chosen.isdecimal():
        sys.exit(f"DSEC_GATEWAY_PORT is a number, not {chosen!r}")
    home = os.environ.get("DSEC_HOME")
    path = home and os.path.join(home, URL_FILE)
    earlier = _remembered(path) if path else []
    listener = _bind(host, [int(chosen)] if chosen else [*earlier, *random.sample(PORTS, 100)])
    local = EVERYWHERE.get(host, host)
    url = f"http://{f'[{local}]' if ':' in local else local}:{listener.getsockname()[1]}"
    if path:
        _publish(path, url)
    print(f"listening on {url}", flush=True)
    return listener
