"""An operation whose client is the keeper on the host, which holds its output and its limits."""

import math

from dsec_nodeagent.keeper.operation import Operation
from dsec_nodeagent.keeper.pipes import Input
from dsec_nodeagent.vm.link import COUNT, WINDOW, Kind, Link
from dsec_schemas.operations import Start


class Carried(Operation):
    def __init__(self, link: Link, number: int, request: Start, data: bytes) -> None:
        self._link, self._number = link, number
        self._started = self._orphan = False
        self._window, self._owed, self._input_open = WINDOW, 0, request.more_input
        super().__init__(request, b"")
        self.input = Input(data, not request.more_input, self._input_left)
        self.spawned = True
        self.touched = math.inf  # the host knows when a client has gone

    @property
    def started(self) -> bool:
        return self._started

    @started.setter
    def started(self, started: bool) -> None:
        if started and not self._started:
            self._link.send(Kind.STARTED, self._number, COUNT.pack(self.pid or 0))
        self._started = started

    def print(self, stream: int, data: bytes) -> None:
        if self._orphan:
            return
        self._link.send(Kind.STDERR if stream else Kind.STDOUT, self._number, data)
        self._window -= len(data)
        if self._window <= 0:
            for source in self.sources.values():
                source.pause()

    def allow(self, size: int) -> None:
        self._window += size
        if self._window > 0:
            for source in self.sources.values():
                source.resume()

    def orphan(self) -> None:
        """In a fork, where it has no client: a command runs on unheard, and a call ends."""
        self._orphan = True
        self.allow(WINDOW - self._window)
        if not self.command:
            self.cancel()

    def take_input(self, data: bytes, end: bool) -> None:
        if self._input_open:
            self._owed += len(data)
            self._input_open = not end
            self.input.write(data, end)

    def _input_left(self) -> None:
        if self._input_open and self.input.ended:
            self._input_open = False
            self._link.send(Kind.INPUT_CLOSED, self._number)
        elif (taken := self._owed - len(self.input.pending)) >= WINDOW // 4:
            self._owed -= taken
            self._link.send(Kind.CREDIT, self._number, COUNT.pack(taken))
