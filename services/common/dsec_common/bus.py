"""A service's connection to NATS, and request and reply over it."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import nats.errors
import nats.js.errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from dsec_common import envelopes, majority, metrics
from dsec_common.service import background
from dsec_common.settings import Settings
from dsec_schemas import dialing, subjects, wire
from dsec_schemas.errors import Error, InfrastructureError
from dsec_schemas.inbox import Inbox, Unanswered as Unanswered

log = logging.getLogger(__name__)
M = TypeVar("M", bound=wire.Model)
Reply = wire.Model | tuple[wire.Model, bytes]
ANSWERS = metrics.Counter("requests", "Requests answered, by the error's class or as `ok`.", "outcome")

_BUS_IS_AWAY = (
    nats.errors.TimeoutError,
    nats.errors.NoRespondersError,
    nats.js.errors.NoStreamResponseError,
    nats.js.errors.ServiceUnavailableError,
)
"""While a server restarts, or the servers choose a leader."""

_inboxes: WeakKeyDictionary[Client, dict[str, Inbox]] = WeakKeyDictionary()


class Away(InfrastructureError):
    """What a request needs is out of reach for a moment. Its caller is told to ask again, and sees no error."""


async def _log_error(error: Exception) -> None:
    log.warning("bus: %r", error)


def options(settings: Settings) -> dict[str, Any]:
    """Connection options, for nats-py and for FastStream alike."""
    return {
        "servers": dialing.servers(settings.url),
        "inbox_prefix": subjects.inbox(subjects.SYSTEM),
        "max_reconnect_attempts": -1,
        "reconnect_time_wait": 0.1,
        "ping_interval": min(2, settings.node_timeout / 12),
        "max_outstanding_pings": 2,
        "connect_timeout": 2,
        "error_cb": _log_error,
    }


async def connect(settings: Settings) -> Client:
    client, tls = Client(), dialing.tls(settings.url, settings.ca)
    await client.connect(
        tls=tls,
        reconnected_cb=giving_up(lambda: client),
        **dialing.login(settings.service_password),
        **options(settings),
    )
    return watched(client)


def watched(client: Client) -> Client:
    """Before any subscription. The process is healthy only while its first connection is up."""
    envelopes.read_any(client)
    dialing.fail_over_quickly(client)
    if len(client.servers) > 1:
        background(majority.stay_with(client))
    metrics.checks.setdefault("bus", lambda: client.is_connected)
    return client


def giving_up(client: Callable[[], Client]) -> Callable[[], Awaitable[None]]:
    """A callback for a reconnection: no request then waits for an answer that went to the old connection."""

    async def give_up() -> None:
        log.warning("bus: connected again")
        for inbox in _inboxes.get(client(), {}).values():
            inbox.give_up_all()

    return give_up


async def send(bus: Client, subject: str, payload: bytes, timeout: float, scope: str = subjects.SYSTEM) -> bytes:
    """The reply comes to an inbox of `scope`, in a part where no token may listen."""
    inboxes = _inboxes.setdefault(bus, {})
    if scope not in inboxes:
        inboxes[scope] = Inbox(bus, scope, "" if scope == subjects.SYSTEM else subjects.SYSTEM)
    try:
        return await inboxes[scope].request(subject, payload, timeout)
    except Unanswered as error:
        raise type(error)(f"{subject}: {error}") from None


async def ask(bus: Client, subject: str, request: wire.Model, reply: type[M], timeout: float = 10) -> M:
    """One request. Raises the error in the reply, or `Unanswered`."""
    answer = await send(bus, subject, wire.encode(request), timeout, subjects.project_of(subject))
    return wire.decode_reply(reply, answer)[0]


async def answer(bus: Client, message: Msg, handler: Callable[[Msg], Awaitable[Reply]]) -> None:
    """Reply with what `handler` returns or raises. No message can end the service.

    While the bus is away it says nothing, and the caller asks again as it would if this service were away.
    """
    headers = None
    try:
        reply = await handler(message)
        payload = wire.encode(*reply) if isinstance(reply, tuple) else wire.encode(reply)
        ANSWERS.add(1, "ok")
    except Away as error:
        log.info("%s must be asked again: %s", message.subject, error)
        payload, headers = b"", {"Status": "503"}  # as the server answers when nothing listens
    except Error as error:
        ANSWERS.add(1, type(error).__name__)
        payload = wire.encode_error(error)
    except _BUS_IS_AWAY as error:
        log.warning("leaving %s unanswered: %r", message.subject, error)
        return
    except Exception as error:
        ANSWERS.add(1, "InfrastructureError")
        log.exception("handling %s", message.subject)
        payload = wire.encode_error(InfrastructureError(f"handling {message.subject} failed: {error!r}"))
    if subjects.may_reply(message.subject, message.reply):
        await bus.publish(message.reply, payload, headers=headers)


def answering(bus: Client, handler: Callable[[Msg], Awaitable[Reply]]) -> Callable[[Msg], Awaitable[None]]:
    """A subscription's callback that answers each request in a task of its own."""

    async def receive(message: Msg) -> None:
        background(answer(bus, message, handler))

    return receive


async def serve(bus: Client, subject: str, handler: Callable[[Msg], Awaitable[Reply]], queue: str = "") -> Subscription:
    return await bus.subscribe(subject, queue=queue, cb=answering(bus, handler))
