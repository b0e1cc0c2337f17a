"""Two settings of the process, without which messages of 1 MiB cost about twice the CPU."""

import nats.aio.client

from dsec_schemas.fields import MIB


def prepare() -> None:
    """Before connecting."""
    nats.aio.client.DEFAULT_BUFFER_SIZE = MIB  # else it stops and restarts reading the socket after every 64 KiB
    # glibc keeps up to twice the largest block that was ever freed. Else each copy of a message faults in new pages.
    bytes(4 * MIB)
