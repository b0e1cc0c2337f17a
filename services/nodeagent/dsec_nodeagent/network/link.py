"""One sandbox in the router: its questions and its connections, each put to its policy.

An allowed name resolves to an address that only stands for it. So a connection says which name it is for, the
router resolves that itself, and the address that it checks is the one that it connects to.
"""

import asyncio
import contextlib
import errno
import functools
import socket
import zlib
from collections.abc import Callable, Coroutine
from ipaddress import IPv4Address
from typing import Any

from dsec_common.service import background
from dsec_nodeagent.network import dns, mirror, packets
from dsec_nodeagent.network.devices import FIRST_NAME, ROUTER
from dsec_nodeagent.network.index import Index
from dsec_nodeagent.network.outside import LOOK_UPS, Outside, Share
from dsec_nodeagent.network.policy import NO_RULE, WITHHELD, Address, Policy, Target
from dsec_nodeagent.network.relay import relay
from dsec_nodeagent.network.stack import Flow, Stack, abort, flushed
from dsec_schemas.network import Domain

MAX_NAMES, MAX_QUESTIONS, MAX_REFUSALS = 4096, 256, 256
_STAND_INS = 1 << 23
_MIRROR = socket.inet_aton(ROUTER), mirror.PORT


class Refused(Exception):
    """The text says why."""


class Link:
    def __init__(
        self, fds: list[int], policy: Policy, outside: Outside, index: Index, on_refusal: Callable[[str], None]
    ) -> None:
        self._policy, self._outside, self._on_refusal = policy, outside, on_refusal
        self._stack = Stack(fds, self._on_flow, self._on_other)
        self._look_ups, self._customer = Share(LOOK_UPS), mirror.Customer(index, self._report)
        self._names: dict[bytes, str] = {}
        self._refusals: set[str] = set()
        self._connections: set[asyncio.Task[None]] = set()
        self._questions: set[asyncio.Task[None]] = set()

    async def change(self, policy: Policy) -> None:
        """When this returns, nothing that the old policy let in is left, unless the new one only adds to it."""
        old, self._policy = self._policy, policy
        if not policy.widens(old):
            await self._cut()
            self._stack.deliver()

    async def _cut(self) -> None:
        for task in (tasks := list(self._connections)):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def close(self) -> None:
        self._stack.close()
        await self._cut()

    def _report(self, text: str) -> None:
        if text not in self._refusals and len(self._refusals) < MAX_REFUSALS:
            self._refusals.add(text)
            self._on_refusal(text)

    def _start(self, tasks: set[asyncio.Task[None]], work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        tasks.add(task := background(work))
        task.add_done_callback(tasks.discard)
        return task

    def _label(self, address: bytes) -> str:
        return self._names.get(address) or socket.inet_ntoa(address)

    def _on_other(self, packet: bytes) -> None:
        address, port = packet[16:20], packets.PORTS.unpack_from(packet, packets.HEADER)[1]
        if packet[9] == packets.UDP and (address, port) == (_MIRROR[0], 53):
            if len(self._questions) < MAX_QUESTIONS:
                self._start(self._questions, self._answer(packet))
        elif packet[9] == packets.UDP:
            self._report(f"{self._label(address)}:{port} by UDP: only TCP is carried")
            self._stack.send(packets.unreachable(packet, port=True))
        elif packet[9] != packets.ICMP or packet[packets.HEADER] == packets.PING:
            self._report(f"{self._label(address)}: only TCP is carried")
            self._stack.send(packets.unreachable(packet, port=False))

    async def _answer(self, packet: bytes) -> None:
        if not (question := dns.Question.read(message := packet[packets.HEADER + 8 :])):
            self._stack.send(packets.datagram(packet, dns.malformed(message)))
            return
        name, answer = question.name, question.answer(dns.NO_SUCH_NAME)
        try:
            if not name.endswith(".arpa") and await self._addresses(Target(name, None, None)):
                answer = question.answer(dns.FOUND, self._stand_in(name) if question.wants_address else None)
        except Refused as reason:
            self._report(f"{name}: {reason}")
        except OSError:
            answer = question.answer(dns.FAILED)
        self._stack.send(packets.datagram(packet, answer))

    def _stand_in(self, name: str) -> bytes:
        number = zlib.crc32(name.encode())
        while self._names.get(address := (IPv4Address(FIRST_NAME) + number % _STAND_INS).packed, name) != name:
            number += 1
        self._names.pop(address, None)
        self._names[address] = name
        if len(self._names) > MAX_NAMES:
            del self._names[next(iter(self._names))]
        return address

    async def _addresses(self, asked: Target) -> list[Address]:
        """Those that it may reach. Raises `Refused` if the policy leaves none."""
        policy, outside, share = self._policy, self._outside, self._look_ups
        if reason := policy.refusal(asked):
            raise Refused(reason)
        allowed = []
        for address in [asked.address] if asked.address else await outside.resolve(str(asked.name), share):
            target = Target(asked.name, address, asked.port)
            reason = policy.refusal(target, ours=await outside.is_ours(address, share))
            if not (reason := reason or await self._alias_of_withheld(policy, target)):
                allowed.append(address)
        if reason and not allowed:
            raise Refused(reason)
        return allowed

    async def _alias_of_withheld(self, policy: Policy, target: Target) -> str | None:
        for host in policy.withheld if target.port else []:
            if isinstance(host, Domain) and host.port in (None, target.port) and not host.name.startswith("*"):
                with contextlib.suppress(OSError):  # a node may well have no way to the public index
                    if target.address in await self._outside.resolve(host.name, self._look_ups):
                        return WITHHELD
        return None

    def _on_flow(self, flow: Flow) -> None:
        if len(self._connections) >= (allowance := self._outside.allowance):
            self._report(f"more than {allowance} connections at once")
            self._stack.end(flow)
            return
        self._outside.connections += 1
        self._start(self._connections, self._carry(flow)).add_done_callback(lambda _: self._end(flow))

    def _end(self, flow: Flow) -> None:
        self._outside.connections -= 1
        self._stack.end(flow)

    async def _carry(self, flow: Flow) -> None:
        try:
            await (self._serve_mirror(flow) if (flow.address, flow.port) == _MIRROR else self._relay(flow))
        except Refused as reason:
            self._report(f"{self._label(flow.address)}:{flow.port}: {reason}")
        except OSError as error:
            if not flow.arrival and error.errno != errno.ECONNREFUSED:
                self._stack.send(packets.unreachable(flow.syn, port=False))

    async def _serve_mirror(self, flow: Flow) -> None:
        if not (hiding := self._policy.mirror):
            raise Refused(NO_RULE)
        inner = await self._stack.let_in(flow)
        await mirror.Session(inner, self._customer, hiding).serve()
        await flushed(inner)
        inner.close()

    async def _relay(self, flow: Flow) -> None:
        name = self._names.get(flow.address)
        asked = Target(name, None if name else IPv4Address(flow.address), flow.port)
        outer, address = await self._connect(await self._addresses(asked), flow.port)
        try:
            inner = await self._stack.let_in(flow)
            await relay(inner, outer, functools.partial(self._vet, flow, asked, address))
            for end in (inner, outer):
                await flushed(end)
                end.close()
        finally:
            abort(outer)

    async def _connect(self, addresses: list[Address], port: int) -> tuple[socket.socket, Address]:
        failure = OSError(errno.EHOSTUNREACH, "the name has no address")
        for address in addresses:
            try:
                return await self._outside.connect(address, port), address
            except OSError as error:
                failure = error
        raise failure

    def _vet(self, flow: Flow, asked: Target, address: Address, host: str) -> None:
        """One server often has many names, so the one that the first bytes ask it for must be allowed as well."""
        target = Target(host, None, asked.port)
        if target.within(self._policy.withheld):
            raise Refused(f"it asked for {host[:253]}; {WITHHELD}")
        by_address = not self._policy.refusal(Target(None, address, asked.port))
        if (
            not by_address
            and host != socket.inet_ntoa(flow.address)
            and asked.name
            and (reason := self._policy.refusal(target))
        ):
            raise Refused(f"it asked for {host[:253]}; {reason}")
