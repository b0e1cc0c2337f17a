"""FastStream, as placement uses it."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

from faststream import StreamMessage
from faststream.nats import NatsBroker
from faststream.nats.security import NatsJWT
from nats.aio.client import Client
from nats.aio.msg import Msg

from dsec_common import bus
from dsec_common.settings import Settings
from dsec_schemas import dialing

log = logging.getLogger(__name__)


async def _undecoded(message: StreamMessage[Msg]) -> Any:
    """Handlers decode for themselves, so that a bad message gets a typed answer."""
    return message.raw_message


class Broker:
    def __init__(self, broker: NatsBroker, nats: Client) -> None:
        self._broker, self.nats = broker, nats

    def listen(self, subject: str, handler: Callable[[Msg], Awaitable[None]], queue: str = "") -> None:
        async def receive(message: Msg) -> None:
            try:
                await handler(message)
            except Exception:  # FastStream would drop it in silence
                log.exception("handling %s", message.subject)

        self._broker.subscriber(subject, queue, no_reply=True)(receive)

    def serve(self, subject: str, handler: Callable[[Msg], Awaitable[bus.Reply]], queue: str = "") -> None:
        self.listen(subject, bus.answering(self.nats, handler), queue)

    async def start(self) -> None:
        await self._broker.start()
        await self.nats.flush()


async def connect(settings: Settings) -> Broker:
    tls, login = dialing.tls(settings.url, settings.ca), dialing.login(settings.service_password)
    broker = NatsBroker(
        **bus.options(settings),
        security=NatsJWT(login["user_jwt_cb"], login["signature_cb"], ssl_context=tls, use_ssl=bool(tls)),
        reconnected_cb=bus.giving_up(lambda: client),
        decoder=_undecoded,
        apply_types=False,
        logger=None,
    )
    client: Client = await broker.connect()
    return Broker(broker, bus.watched(client))
