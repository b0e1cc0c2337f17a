"""Keeping a library that we do not use out of our own programs."""

import contextlib
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def without_aiohttp() -> Iterator[None]:
    """nats-py loads it if it can, for WebSockets. That takes longer than a whole `dsec` command."""
    sys.modules.setdefault("aiohttp", None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if sys.modules.get("aiohttp", sys) is None:
            del sys.modules["aiohttp"]
