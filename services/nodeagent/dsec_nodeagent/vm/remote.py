"""The guest's agent, as its keeper sees it: each operation is carried there and back.

Nothing that a guest sends is trusted. It is bounded in size, it can only speak of its own operations, and it
cannot blame the platform: a guest that breaks the protocol, reports a failure of ours or falls silent has crashed.
"""

import itertools
import os
import select
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

from dsec_common.changes import Changes
from dsec_nodeagent.keeper import pipes, process, states
from dsec_nodeagent.keeper.operation import Operation
from dsec_nodeagent.vm.cable import Cable
from dsec_nodeagent.vm.link import COUNT, WINDOW, Kind, Link, Violation
from dsec_schemas import errors, wire
from dsec_schemas.fields import MIB
from dsec_schemas.operations import Action, Exit, Start

M = TypeVar("M", bound=wire.Model)

MAX_ANSWER = 64 * MIB
TICK = 5.0
SILENCE = 60.0
"""How long a guest may leave us without an answer, or a command may outlast its timeout."""
MAX_AHEAD = WINDOW + 8 * MIB
"""When a command ends, what is in its pipes is sent whatever the window."""

_GUEST_ERRORS = (errors.NotFound, errors.InvalidRequest, errors.QuotaExceeded, errors.PermissionDenied)


class Crashed(Exception):
    """The guest did not see the request through. The text says why."""


class Silent(Crashed):
    """It may only be waiting for the layer store."""


class Underway(NamedTuple):
    """An operation that goes on in a guest that moves."""

    number: int
    owed: int
    """Bytes of output for which the guest has not had credit back."""
    window: int | None
    """For input, unless that has ended."""


class Position(NamedTuple):
    """Where the conversation with a saved guest stood, for its forks or its next keeper to go on from."""

    number: int
    unread: bytes
    unsent: bytes
    underway: Mapping[str, Underway] = {}
    """By operation id."""


class Errand(Operation):
    """An operation of the host's own, which keeps its output."""

    def __init__(self, action: Action) -> None:
        super().__init__(Start(op="errand-0", action=action), b"")
        self._printed = bytearray()

    def print(self, stream: int, data: bytes) -> None:
        self._printed += data
        if len(self._printed) > MAX_ANSWER:
            raise Violation("its agent's answer is too long")

    def answer(self, model: type[M]) -> M:
        try:
            return wire.decode(model, bytes(self._printed))
        except errors.InvalidRequest:
            raise Crashed("its agent's answer cannot be read") from None


class _Credit(pipes.Source):
    """Stands where an operation expects a pipe. Paused, it lets the guest's window run out."""

    def __init__(self, give: Callable[[int], None]) -> None:
        self._give, self._paused, self.owed = give, False, 0

    def take(self, size: int) -> None:
        self.owed += size
        if self.owed > MAX_AHEAD:
            raise Violation("it sent output beyond its window")
        if not self._paused:
            self.resume()

    def pause(self) -> None:
        self._paused = True

    def resume(self) -> None:
        self._paused = False
        if self.owed >= WINDOW // 2:
            self._give(self.owed)
            self.owed = 0


class _Feed(pipes.Source):
    """Reads an operation's input as a process would, and sends it on as fast as the guest gives credit."""

    def __init__(self, op: Operation, send: Callable[[Kind, bytes], None], window: int) -> None:
        reader, writer = os.pipe()
        super().__init__(reader, self._pass_on)
        self._send, self.window = send, window
        op.input.connect(writer)

    @property
    def has_more(self) -> bool:
        poll = select.poll()
        poll.register(self.fd, select.POLLIN)
        return bool(poll.poll(0))

    def _pass_on(self, data: bytes) -> None:
        self._send(Kind.INPUT, data)
        self.allow(-len(data))

    def allow(self, size: int) -> None:
        self.window = min(self.window + size, WINDOW)
        if self.window > 0:
            self.resume()
        else:
            self.pause()

    def close(self) -> None:
        if not self.closed:
            self._send(Kind.INPUT_END, b"")
        super().close()


class _Request:
    def __init__(self, op: Operation | None) -> None:
        self.op = op
        self.changes = Changes()
        self.end: bytes | Crashed | None = None
        self.feed: _Feed | None = None
        self.credit: _Credit | None = None


class Remote:
    """`on_hello` is called when an agent has started, and `on_violation` when it can no longer be spoken to."""

    def __init__(
        self,
        fd: int,
        on_hello: Callable[[], None],
        on_violation: Callable[[str], None],
        position: Position | None = None,
        *,
        held: bool = False,
    ) -> None:
        self._link = Link(fd, self._receive, on_violation)
        self._on_hello = on_hello
        self.cable = Cable(self._link)
        self._numbers = itertools.count(position.number if position else 1)
        self._requests: dict[int, _Request] = {}
        self._heard = 0
        self._closed: str | None = None
        self._awaited = dict(position.underway) if position else {}
        """They must be run again here before the guest goes on."""
        self.hold(held)
        if position:
            self._link.go_on_from(position.unread, position.unsent)

    def position(self, undelivered: bytes) -> Position:
        unread, unsent = self._link.position()
        return Position(next(self._numbers), unread, undelivered + unsent)

    def catch_up(self) -> None:
        self._link.read()

    def can_go_on_elsewhere(self, op: Operation) -> bool:
        """Whether the guest has it, with all its input so far."""
        for request in self._requests.values():
            if request.op is op and request.end is None:
                return op.started and (not request.feed or request.feed.closed or not request.feed.has_more)
        return False

    def underway(self) -> dict[str, Underway]:
        return {
            request.op.id: Underway(number, request.credit.owed, feed.window if feed and not feed.closed else None)
            for number, request in self._requests.items()
            for feed in [request.feed]
            if request.op and request.credit
        }

    def tell(self, kind: Kind, data: bytes) -> None:
        self._link.send(kind, 0, data)

    def hold(self, held: bool) -> None:
        """Send nothing, and let no time pass, while the guest is stopped."""
        self._held = held
        self._link.hold(held)

    async def ask(self, kind: Kind, data: bytes = b"") -> None:
        number, request = next(self._numbers), _Request(None)
        self._link.send(kind, number, data)
        answer = await self._await_end(number, request)
        if kind == Kind.SETUP:  # none of the sandbox's code has run, so a failure may well be ours
            wire.decode_reply(wire.Empty, answer)
        else:
            _answer(wire.Empty, answer)

    async def run(self, op: Operation) -> Exit:
        request, link, waited = _Request(op), self._link, 0.0
        if underway := self._awaited.pop(op.id, None):
            number, owed, window = underway
        else:
            whole = op.input.ended and len(op.input.pending) <= 1 << 16
            number, owed, window = next(self._numbers), 0, None if whole else WINDOW
            start = Start.model_construct(op=op.id, action=op.action, more_input=not whole)
            link.send(Kind.START, number, wire.encode(start) + b"\n" + (op.input.pending if whole else b""))
            waited = time.monotonic() - op.received
        request.credit = _Credit(lambda size: link.send(Kind.CREDIT, number, COUNT.pack(size)))
        request.credit.take(owed)
        op.sources = {0: request.credit, 1: request.credit}
        op.on_cancel = lambda: link.send(Kind.CANCEL, number)
        op.on_control = lambda control: link.send(Kind.CONTROL, number, wire.encode(control))
        if op.cancelled:
            op.on_cancel()
        try:
            if window is not None:
                request.feed = _Feed(op, lambda kind, data: link.send(kind, number, data), window)
            end = _checked(await self._await_end(number, request))
        finally:
            op.sources, op.on_cancel = {}, lambda: None
            if request.feed:
                request.feed.close()
        end.queued += waited
        return end

    async def _await_end(self, number: int, request: _Request) -> bytes:
        """Time is counted in ticks, so that neither a pause nor a keeper that was held up counts against the guest."""
        if self._closed:
            raise Crashed(self._closed)
        self._requests[number] = request
        op, heard, silent, running, cancelled = request.op, -1, 0.0, 0.0, 0.0
        try:
            while not await request.changes.until(lambda: request.end is not None, TICK):
                if self._held:
                    continue
                silent, heard = silent + TICK if heard == self._heard else 0, self._heard
                if not self._waits_its_turn(number):
                    running += TICK
                    cancelled += TICK * bool(op and op.cancelled)
                allowed = (op.command.timeout if op.command else float("inf")) if op else 10 * SILENCE
                if max(silent, running - allowed, cancelled) >= SILENCE:
                    self._link.send(Kind.CANCEL, number)
                    raise Silent("it stopped answering")
                if op and not op.cancelled and _abandoned(op):
                    op.cancel()
                self._link.send(Kind.PING)
        finally:
            del self._requests[number]
        assert request.end is not None
        if isinstance(request.end, Crashed):
            raise request.end
        return request.end

    def _waits_its_turn(self, number: int) -> bool:
        """Behind an earlier command of the same shell."""

        def shell(request: _Request) -> str | None:
            return request.op.command.shell if request.op and request.op.command else None

        name = shell(self._requests[number])
        return bool(name) and any(shell(other) == name for key, other in self._requests.items() if key < number)

    def _receive(self, kind: int, number: int, data: bytes) -> None:
        self._heard += 1
        if kind == Kind.HELLO:
            self._on_hello()
        elif kind == Kind.PACKET:
            self.cable.deliver(data)
        elif not Kind.HELLO < kind <= Kind.END and kind not in (Kind.CREDIT, Kind.PING):
            raise Violation(f"it sent a frame of kind {kind}")
        elif (request := self._requests.get(number)) and request.end is None:
            if kind == Kind.END:
                request.end = data
                request.changes.announce()
            elif request.op:
                _progress(request, request.op, kind, data)

    def _fail(self, cause: str) -> None:
        for request in self._requests.values():
            request.end = Crashed(cause) if request.end is None else request.end
            request.changes.announce()

    def reset(self, cause: str) -> None:
        """The agent has ended, and another may start."""
        if not self._closed:
            self._fail(cause)
            self._link.reset()

    def close(self, cause: str) -> None:
        if not self._closed:
            self._closed = cause
            self._link.read()  # its last words
            self._link.close()
            self._fail(cause)


def _abandoned(op: Operation) -> bool:
    limit = states.ABANDONED if op.action.kind in ("diff", "pack") else process.ABANDONED
    return not op.command and op.action.kind not in ("listen", "watch") and time.monotonic() - op.touched > limit


def _progress(request: _Request, op: Operation, kind: int, data: bytes) -> None:
    if kind == Kind.STARTED:
        op.started, op.pid = True, int.from_bytes(data[: COUNT.size], "little") if op.spawned else None
        op.changes.announce()
    elif kind in (Kind.STDOUT, Kind.STDERR) and request.credit:
        op.print(kind - Kind.STDOUT, data)
        request.credit.take(len(data))
    elif kind == Kind.INPUT_CLOSED:
        op.input.close()
    elif kind == Kind.CREDIT and request.feed:
        request.feed.allow(int.from_bytes(data[: COUNT.size], "little"))


def _answer(model: type[M], data: bytes) -> M:
    try:
        if not data.startswith(b'{"error":'):
            return wire.decode(model, data)
        problem = wire.decode(wire.Failure, data).error
    except errors.InvalidRequest:
        raise Crashed("its agent's answer cannot be read") from None
    problem.message = problem.message[:4000]
    if isinstance(error := problem.exception(), _GUEST_ERRORS):
        raise error
    raise Crashed(problem.message)


def _checked(data: bytes) -> Exit:
    answer = _answer(Exit, data)
    if not (answer.status != "exited") <= answer.code <= 255 or answer.status == "compile_error":
        raise Crashed("its agent reported an end that cannot be")
    return answer
