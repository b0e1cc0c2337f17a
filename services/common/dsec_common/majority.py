"""Leaving a server that is cut off from the others. It would keep its clients, though it can do nothing for them."""

import asyncio
import contextlib
import logging

import nats.errors
from nats.aio.client import Client

log = logging.getLogger(__name__)
ROLL_CALL = "$SYS.REQ.ACCOUNT.PING.STATZ"
"""Each server in reach answers."""


async def _has_company(client: Client, timeout: float) -> bool:
    answers = await client.subscribe(client.new_inbox())
    try:
        await client.publish(ROLL_CALL, reply=answers.subject)
        for _ in range(2):
            await answers.next_msg(timeout)
    except nats.errors.TimeoutError:
        return False
    finally:
        await answers.unsubscribe()
    return True


async def stay_with(client: Client) -> None:
    """It asks twice, since its own process may have been the slow one."""
    interval = client.options["ping_interval"]
    while not client.is_closed:
        await asyncio.sleep(2 * interval)
        reconnects = client.stats["reconnects"]
        with contextlib.suppress(nats.errors.Error):
            alone = not await _has_company(client, interval) and not await _has_company(client, interval)
            if alone and client.is_connected and reconnects == client.stats["reconnects"]:
                log.warning("bus: this server reaches no other; trying the next")
                await client.force_reconnect()
