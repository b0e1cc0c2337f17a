"""The router's process. It takes its keeper's orders on descriptor 0, and ends when the keeper does."""

import asyncio
import encodings.idna  # noqa: F401  # after the fall from root, an import may be unable to read its file
import functools
import logging
import netrc  # noqa: F401
import os
import socket

import uvloop

from dsec_nodeagent.network import mirror
from dsec_nodeagent.network.index import Index
from dsec_nodeagent.network.link import Link
from dsec_nodeagent.network.messages import MAX_MESSAGE, Notice, Order
from dsec_nodeagent.network.outside import Outside
from dsec_nodeagent.network.policy import Policy
from dsec_nodeagent.network.settings import NetworkSettings
from dsec_schemas import wire
from dsec_schemas.errors import Error, InfrastructureError

NOBODY = 65534


class Router:
    def __init__(self, keeper: socket.socket) -> None:
        self._keeper = keeper
        self._links: dict[str, Link] = {}

    @functools.cached_property
    def _shared(self) -> tuple[NetworkSettings, Outside, Index]:
        """Made for the first order, so that its caller hears of bad settings."""
        settings = NetworkSettings.load()
        return settings, Outside(settings), Index(settings.pypi_index)

    async def serve(self) -> None:
        waiting = asyncio.Event()
        while True:
            asyncio.get_running_loop().add_reader(self._keeper.fileno(), waiting.set)
            await waiting.wait()
            asyncio.get_running_loop().remove_reader(self._keeper.fileno())
            waiting.clear()
            message, fds, _, _ = socket.recv_fds(self._keeper, MAX_MESSAGE, 3)
            if not message:
                return
            order = wire.decode(Order, message)
            try:
                self._tell(Notice(sandbox=order.sandbox, env=await self._obey(order, fds)))
            except Error as error:
                for fd in fds:
                    os.close(fd)
                self._tell(Notice(sandbox=order.sandbox, problem=wire.Problem.of(error)))

    def _tell(self, notice: Notice) -> None:
        self._keeper.send(wire.encode(notice))

    async def _obey(self, order: Order, fds: list[int]) -> dict[str, str]:
        if order.rules is None:
            await self._links.pop(order.sandbox).close()
            return {}
        settings, outside, index = self._shared
        policy = Policy(order.rules, settings)
        if order.sandbox in self._links:
            await self._links[order.sandbox].change(policy)
        elif len(fds) < 3:
            raise InfrastructureError("the node's network router has run out of descriptors")
        else:

            def report(text: str) -> None:
                self._tell(Notice(sandbox=order.sandbox, refused=text))

            self._links[order.sandbox] = Link(fds, policy, outside, index, report)
        return (mirror.ENV if policy.mirror else {}) | policy.env


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    router = Router(socket.socket(fileno=0))

    async def serve() -> None:
        os.setgroups([])
        os.setresgid(NOBODY, NOBODY, NOBODY)
        os.setresuid(NOBODY, NOBODY, NOBODY)
        try:
            await router.serve()
        except Exception:
            logging.exception("the network router")
        os._exit(0)  # without waiting for threads

    uvloop.run(serve())


if __name__ == "__main__":
    main()
