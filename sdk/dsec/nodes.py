"""`client.nodes`. All of it takes an admin token of the project `default`."""

import asyncio
import builtins
import math
import time
from collections.abc import Callable
from typing import TypeVar

from dsec.blocking import Blocking, blocking
from dsec.connection import Connection
from dsec_schemas import subjects, wire
from dsec_schemas.errors import InvalidRequest, NotFound, PermissionDenied
from dsec_schemas.nodes import Drain, Draining, NodeInfo, Nodes as Listing

M = TypeVar("M", bound=wire.Model)
POLL = 0.25


class AsyncNodes:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def list(self) -> builtins.list[NodeInfo]:
        """Every node that has not been lost, by name."""
        if not self._connection.holder.runs_the_cluster:  # the server would refuse it too, in other words
            raise PermissionDenied(f"managing nodes takes an admin token of the project {subjects.DEFAULT_PROJECT!r}")
        if self._connection.project != subjects.DEFAULT_PROJECT:
            raise PermissionDenied("a client that acts in the role 'run' cannot manage nodes")
        return (await self._connection.ask(subjects.nodes(subjects.NO_NODE, "list"), wire.Empty(), Listing))[0].items

    async def _require(self, node: str) -> None:
        if node not in (names := [item.name for item in await self.list()]):
            raise NotFound(f"the cluster has no node {node!r}; it has {', '.join(names[:10]) or 'none'}")

    async def _ask(self, node: str, verb: str, request: wire.Model, reply: type[M]) -> M:
        subject = subjects.nodes(node, verb)
        answer = await self._connection.send(subject, wire.encode(request), 3, lambda: self._require(node))
        return wire.decode_reply(reply, answer)[0]

    async def drain(
        self,
        node: str,
        *,
        drop_processes: bool = False,
        timeout: float | None = None,
        progress: Callable[[Draining], object] | None = None,
    ) -> Draining:
        """Give it no new work, move what can move, and wait until it is empty or `timeout` seconds have passed.

        Containers move only with `drop_processes`. The drain goes on after this has returned, until `undrain`.
        """
        if timeout is not None and not timeout >= 0:
            raise InvalidRequest(f"timeout must be 0 or more seconds, not {timeout}")
        request = wire.build(Drain, drop_processes=drop_processes)
        await self._require(node)
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        state = await self._ask(node, "drain", request, Draining)
        while state.sandboxes and time.monotonic() < deadline:
            if progress:
                progress(state)
            await asyncio.sleep(POLL)
            if not (state := await self._ask(node, "progress", wire.Empty(), Draining)).drained:
                raise InvalidRequest(f"the drain of node {node} was called off")
        return state

    async def undrain(self, node: str) -> None:
        """Let it take work again. What has moved stays where it is."""
        await self._require(node)
        await self._ask(node, "undrain", wire.Empty(), Draining)


class Nodes(Blocking[AsyncNodes]):
    list = blocking(AsyncNodes.list)
    drain = blocking(AsyncNodes.drain)
    undrain = blocking(AsyncNodes.undrain)
