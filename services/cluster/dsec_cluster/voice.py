"""`python -m dsec_cluster.voice URL NAME`: whether a server that has just started can answer its peers.

nats-server 2.10.27 may start the sender of its Raft messages before it has stored the account that they are sent in.
It then drops them all, in silence, for as long as it runs. So we listen on it until it has spoken once.
"""

import asyncio
import hashlib
import os
import string
import sys
import time
from pathlib import Path

from nats.aio.client import Client
from nats.aio.msg import Msg

from dsec_cluster.supervisor import MUTE
from dsec_common.authority import Authority
from dsec_schemas import dialing

PATIENCE = 12.0
"""Seconds of its peers' talk. A follower answers every second, and one without a leader stands within nine."""
_DIGITS = (string.digits + string.ascii_uppercase + string.ascii_lowercase).encode()


def raft_id(name: str) -> bytes:
    """Every Raft message has its sender's in its first 32 bytes."""
    return bytes(_DIGITS[byte % len(_DIGITS)] for byte in hashlib.sha256(name.encode()).digest()[:8])


async def is_mute(home: Path, url: str, ca: str | None, name: str, patience: float = PATIENCE) -> bool:
    """False too if the server ends first."""
    verdict: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
    client, own, first_heard = Client(), raft_id(name), 0.0

    async def decide(mute: bool = False) -> None:
        if not verdict.done():
            verdict.set_result(mute)

    async def hear(message: Msg) -> None:
        nonlocal first_heard
        first_heard = first_heard or time.monotonic()
        if (spoke := own in message.data[:32]) or time.monotonic() - first_heard > patience:
            await decide(not spoke)

    login = dialing.login(Authority(home).system_user())
    await client.connect(url, tls=dialing.tls(url, ca), allow_reconnect=False, closed_cb=decide, **login)
    try:
        await client.subscribe("$NRG.>", cb=hear)
        return await verdict
    finally:
        await client.close()


if __name__ == "__main__":
    found = asyncio.run(is_mute(Path(os.environ["DSEC_HOME"]), sys.argv[1], os.environ.get("DSEC_CA"), sys.argv[2]))
    sys.exit(MUTE if found else 0)
