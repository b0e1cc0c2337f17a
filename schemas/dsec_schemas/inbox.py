"""Request and reply over nats-py, for the SDK and the services alike.

Its own `request` costs twice as much, and after a lost connection it waits out its timeout.
"""

import asyncio
import itertools

import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg

from dsec_schemas import bulk, subjects
from dsec_schemas.errors import Error, InfrastructureError
from dsec_schemas.fields import new_id

bulk.prepare()


class Unanswered(InfrastructureError):
    """The request may or may not have been carried out. Every request is safe to repeat."""


class NobodyListens(Unanswered):
    """Whoever should answer is not connected, or says to ask again."""


class Inbox:
    def __init__(self, client: Client, project: str, token_id: str = "") -> None:
        self._client, self._loop = client, asyncio.get_running_loop()
        self._prefix = f"{subjects.inbox(project, token_id)}.{new_id()}."
        self._numbers = itertools.count()
        self._waiting: dict[str, tuple[str, asyncio.Future[bytes]]] = {}
        """By reply subject, each request's own subject and its reply."""
        self._subscribed = False

    async def request(self, subject: str, payload: bytes, timeout: float) -> bytes:
        """A subject that ends in `>` is completed with the name of a receipt: see `subjects.create`."""
        inbox = f"{self._prefix}{next(self._numbers)}"
        if subject.endswith(">"):
            subject = subject[:-1] + inbox.split(".", 3)[3]
        reply: asyncio.Future[bytes] = self._loop.create_future()
        self._waiting[inbox] = subject, reply
        timer = self._loop.call_later(timeout, self._give_up, inbox, "no answer came")
        try:
            if not self._client.is_connected:
                raise Unanswered("the cluster is out of reach")
            if not self._subscribed:
                self._subscribed = True
                await self._client.subscribe(f"{self._prefix}*", cb=self._receive)
            await self._client.publish(subject, payload, inbox)
            return await reply
        except nats.errors.Error as error:
            raise Unanswered(str(error)) from None
        finally:
            timer.cancel()
            del self._waiting[inbox]

    def _open(self, inbox: str) -> asyncio.Future[bytes] | None:
        waiting = self._waiting.get(inbox)
        return waiting[1] if waiting and not waiting[1].done() else None

    async def _receive(self, message: Msg) -> None:
        if message.headers and "Status" in message.headers:
            self._give_up(message.subject, "nothing listens", NobodyListens)
        elif reply := self._open(message.subject):
            reply.set_result(message.data)

    def _give_up(self, inbox: str, cause: str, kind: type[Unanswered] = Unanswered) -> None:
        if reply := self._open(inbox):
            if not self._client._server_info.get("jetstream"):  # the supervisor's way to outlast that
                cause = "the disk that holds the bus's streams is full"
            reply.set_exception(kind(cause))

    def give_up_all(self) -> None:
        for inbox in self._waiting:
            self._give_up(inbox, "the connection was lost")

    def fail(self, subject: str, error: Error) -> None:
        """End the requests to this subject. nats-py reports a refused one in lower case."""
        for inbox, (asked, _) in self._waiting.items():
            if asked.lower() == subject.lower() and (reply := self._open(inbox)):
                reply.set_exception(error)
