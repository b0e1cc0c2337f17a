"""Telling the bus's servers which tokens are valid."""

import asyncio
import contextlib
import json
import logging

import nats.errors
from nats.aio.client import Client

from dsec_common.authority import Authority
from dsec_common.projects import Projects
from dsec_schemas.errors import InfrastructureError

log = logging.getLogger(__name__)
_UPDATE = "$SYS.REQ.CLAIMS.UPDATE"
_STRAGGLERS = 1.0
"""Seconds to wait for further servers once one has answered."""
_CHECK = 2.0


class Gate:
    def __init__(self, system: Client, authority: Authority, projects: Projects, servers: int) -> None:
        """`system` is a connection to the servers' own account."""
        self._system, self._authority, self._projects, self._servers = system, authority, projects, servers
        self._turn = asyncio.Lock()
        self._listed: list[str] | None = None
        self._jwt = b""

    def _current(self) -> bytes:
        """The account's JWT. It changes only with the tokens, since a new one makes a server reload the account."""
        table = self._projects.table
        if (tokens := list(table.tokens)) != self._listed:
            self._listed, self._jwt = tokens, self._authority.account_jwt(tokens, table.tokens_changed).encode()
        return self._jwt

    async def _ask_all(self, subject: str, payload: bytes = b"") -> list[bytes]:
        answers: list[bytes] = []
        with contextlib.suppress(nats.errors.Error, TimeoutError):
            inbox = await self._system.subscribe(self._system.new_inbox())
            try:
                await self._system.publish(subject, payload, inbox.subject)
                while len(answers) < self._servers:
                    answers.append((await inbox.next_msg(_STRAGGLERS if answers else 5)).data)
            finally:
                await inbox.unsubscribe()
        if not any(answers):
            raise InfrastructureError("no server of the bus answers about its tokens")
        return answers

    async def settle(self) -> None:
        """Returns once every server in reach goes by the table. One that is away catches up from the others."""
        async with self._turn:
            held = await self._ask_all(f"$SYS.REQ.ACCOUNT.{self._authority.account.public}.CLAIMS.LOOKUP")
            if set(held) == {self._current()}:
                return
            await self._projects.catch_up()  # the servers may be the ones that are ahead
            if set(held) != {self._current()}:
                for answer in map(json.loads, await self._ask_all(_UPDATE, self._current())):
                    if "error" in answer:
                        raise InfrastructureError(f"a server of the bus refuses the list of tokens: {answer['error']}")

    async def keep(self) -> None:
        while True:
            await asyncio.sleep(_CHECK)
            try:
                await self.settle()
            except InfrastructureError as error:
                log.warning("%s", error)
