"""Request and reply over nats-py, for the SDK and the services alike.

Its own `request` costs twice as much, and after a lost connection it waits out its timeout.
"""

import asyncio
import itertools

import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg

from dsec_schemas import subjects
from dsec_schemas.errors import InfrastructureError
from dsec_schemas.fields import new_id


class Unanswered(InfrastructureError):
    """The request may or may not have been carried out. Every request is safe to repeat."""


class Inbox:
    def __init__(self, client: Client, project: str) -> None:
        self._client, self._loop = client, asyncio.get_running_loop()
        self._prefix = f"{subjects.inbox(project)}.{new_id()}."
        self._numbers = itertools.count()
        self._waiting: dict[str, asyncio.Future[bytes]] = {}
        self._subscribed = False

    async def request(self, subject: str, payload: bytes, timeout: float) -> bytes:
        inbox = f"{self._prefix}{next(self._numbers)}"
        reply: asyncio.Future[bytes] = self._loop.create_future()
        self._waiting[inbox] = reply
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

    async def _receive(self, message: Msg) -> None:
        if message.headers and not message.data:
            self._give_up(message.subject, "nothing listens")
        elif (reply := self._waiting.get(message.subject)) and not reply.done():
            reply.set_result(message.data)

    def _give_up(self, inbox: str, cause: str) -> None:
        if (reply := self._waiting.get(inbox)) and not reply.done():
            reply.set_exception(Unanswered(cause))

    def give_up_all(self) -> None:
        for inbox in self._waiting:
            self._give_up(inbox, "the connection was lost")
