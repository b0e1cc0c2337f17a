"""Function calls."""

from dsec.connection import Connection


class AsyncCalls:
    """The part of `AsyncClient` that makes function calls."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection


class Calls:
    """The same part of `Client`."""
