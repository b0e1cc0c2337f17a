"""The keeper's side: it holds each sandbox's rules, and hands them to the router. No traffic passes through here."""

import asyncio
import contextlib
import logging
import math
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable
from weakref import WeakKeyDictionary

from dsec_common.service import background
from dsec_nodeagent.container.container import Container
from dsec_nodeagent.keeper.backend import Host, Runner
from dsec_nodeagent.keeper.operation import Operation
from dsec_nodeagent.network import devices
from dsec_nodeagent.network.messages import MAX_MESSAGE, Notice, Order
from dsec_schemas import wire
from dsec_schemas.errors import Error, InfrastructureError, InvalidRequest
from dsec_schemas.events import Assigned
from dsec_schemas.network import BACKENDS, unsupported
from dsec_schemas.operations import Exit

log = logging.getLogger(__name__)

PATIENCE = 60.0
RETRY = 1.0


@runtime_checkable
class Guest(Protocol):
    """A runner whose sandbox has a kernel of its own. It makes the device there, and relays its packets."""

    def open_network(self) -> int: ...

    def set_network_env(self, env: dict[str, str]) -> None: ...


class Router:
    """Starts its process on first use, and again if that dies. Hold `turn` to give an order."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self.turn = asyncio.Lock()
        self.attached: dict[str, Network] = {}
        self.inherited: WeakKeyDictionary[object, list[str]] = WeakKeyDictionary()
        """The rules that went with each fork's checkpoint."""
        self._process: subprocess.Popen[bytes] | None = None
        self._socket: socket.socket | None = None
        self._answer: asyncio.Future[Notice | None] | None = None

    async def open(self) -> None:
        if self._socket:
            return
        if self._process:  # its devices last until it has ended
            await asyncio.to_thread(self._process.wait)
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            env = {name: value for name, value in os.environ.items() if name != "DSEC_SERVICE_PASSWORD"}
            argv = [sys.executable, "-m", "dsec_nodeagent.network.router"]
            self._process = subprocess.Popen(argv, stdin=theirs.fileno(), env=env, cwd="/")
        asyncio.get_running_loop().add_reader(ours.fileno(), self._receive, ours)
        self._socket = ours

    async def order(self, order: Order, fds: Sequence[int] = ()) -> Notice:
        """A router that does not answer is killed, so no rule outlasts an order that revokes it."""
        self._answer, notice = asyncio.get_running_loop().create_future(), None
        if self._socket:
            with contextlib.suppress(OSError):
                socket.send_fds(self._socket, [wire.encode(order)], fds)
                notice = await asyncio.wait_for(self._answer, PATIENCE)
        if not (notice and self._socket):
            self._lose()
            raise InfrastructureError("the node's network router failed; the node agent's log has the cause")
        if notice.problem:
            raise notice.problem.exception()
        return notice

    def _receive(self, channel: socket.socket) -> None:
        try:
            message = channel.recv(MAX_MESSAGE)
        except ConnectionError:
            message = b""
        if not message:
            self._lose()
        elif (notice := wire.decode(Notice, message)).refused is None:
            self._settle(notice)
        elif network := self.attached.get(notice.sandbox):
            network.on_refusal(notice.refused)

    def _settle(self, notice: Notice | None) -> None:
        if self._answer and not self._answer.done():
            self._answer.set_result(notice)

    def check(self) -> None:
        """A process that dies loses its memory first, and its devices may go before its socket does."""
        if self._process and not os.path.exists(f"/proc/{self._process.pid}/exe"):
            self._lose()

    def _lose(self) -> None:
        if self._socket and self._process:
            log.error("the network router has failed")
            self._process.kill()
            asyncio.get_running_loop().remove_reader(self._socket.fileno())
            self._socket.close()
            self._socket = None
            self._settle(None)
            while self.attached:
                self.attached.popitem()[1].mend()


class Network:
    """One sandbox's. Until that has a rule, this does nothing."""

    def __init__(self, router: Router, sandbox_id: str, order: Assigned, runner: Runner) -> None:
        self._guest = runner if isinstance(runner, Guest) else None
        self._router, self._id, self._order = router, sandbox_id, order
        self._rules: list[str] = []
        self._down_until = -math.inf
        self._closed = self._used = False
        self.on_refusal: Callable[[str], object] = lambda _: None

    @property
    def rules(self) -> list[str]:
        return self._rules

    async def start(self, on_refusal: Callable[[str], object]) -> None:
        self.on_refusal, order = on_refusal, self._order
        origin = self._router.host.origin(order)
        await self.set(self._router.inherited.get(origin, order.spec.network) if origin else order.spec.network)

    async def set(self, rules: list[str]) -> None:
        """Returns once they hold. If the platform fails, nothing gets out until they do."""
        if rules and self._order.spec.backend not in BACKENDS:
            raise InvalidRequest(unsupported(self._order.spec.backend))
        self._used |= bool(rules)
        if self._used:
            async with self._router.turn:
                try:
                    await self._apply(rules)
                except InfrastructureError:
                    self._rules = rules
                    raise

    async def _apply(self, rules: list[str]) -> None:
        router = self._router
        if not self._closed and (rules or self._id in router.attached):
            container = router.host.runtime.containers[self._id]
            with contextlib.ExitStack() as closing:
                try:
                    await router.open()
                    fds = [] if self._id in router.attached else await self._make_devices(closing, container)
                except OSError as error:
                    raise InfrastructureError(f"cannot give the sandbox a network device: {error}") from None
                container.network_env = (await router.order(Order(sandbox=self._id, rules=rules), fds)).env
            if self._guest:
                self._guest.set_network_env(container.network_env)
            router.attached[self._id] = self
        self._rules, self._down_until = rules, min(self._down_until, time.monotonic())

    async def _make_devices(self, closing: contextlib.ExitStack, container: Container) -> list[int]:
        if self._guest:
            closing.callback(os.close, near := self._guest.open_network())
            return await devices.make(closing, container.blank.pidfd, near)
        devices.name_the_resolver(container.blank.pid)
        return await devices.make(closing, container.blank.pidfd)

    def mend(self) -> None:
        """The router has died."""
        if self._rules:
            self._down_until = math.inf
            background(self._mend())

    async def _mend(self) -> None:
        while self._down_until == math.inf:
            await asyncio.sleep(RETRY)
            async with self._router.turn:
                with contextlib.suppress(Error):
                    await self._apply(self._rules)

    def after(self, op: Operation, end: Exit) -> Exit:
        """Pass the rules on to a fork, and keep a command from being blamed for the router's death."""
        if op.action.kind == "fork":
            self._router.inherited[op.holds] = self._rules
        if self._used and op.command and end.code:
            self._router.check()
            if op.received < self._down_until:
                raise InfrastructureError("the node's network router failed while the command ran")
        return end

    async def close(self) -> None:
        """Before the container is destroyed."""
        self._closed = True
        if self._used:
            async with self._router.turn:
                if self._router.attached.pop(self._id, None):
                    with contextlib.suppress(Error):
                        await self._router.order(Order(sandbox=self._id))
