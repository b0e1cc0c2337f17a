"""A `listen` operation: see `dsec_schemas.listening`. It is confined like a file call, and never parses a request."""

import _socket
import os
import select

from dsec_schemas.listening import LAST, MAX_CONNECTIONS, MAX_HELD, OPEN, PART, SYNC, frame, take_frames

BLOCK = 1 << 18


def _tell(kind: int, number: int, data: bytes = b"") -> None:
    unsent = memoryview(frame(kind, number, data))
    while unsent:
        unsent = unsent[os.write(1, unsent) :]


class _Peer:
    def __init__(self, number: int, fd: int) -> None:
        self.number, self.socket = number, _socket.socket(fileno=fd)
        self.socket.setblocking(False)
        self.request: list[bytes] = []
        self.reply = bytearray()
        self.answered = self.silent = False

    @property
    def events(self) -> int:
        """It reads to the end even after answering, since closing with input unread would destroy the reply."""
        return (0 if self.silent else select.POLLIN) | (select.POLLOUT if self.answered and self.reply else 0)

    def send(self) -> None:
        try:
            del self.reply[: self.socket.send(self.reply, _socket.MSG_NOSIGNAL)]
            if not self.reply:
                self.socket.shutdown(_socket.SHUT_WR)
        except BlockingIOError:
            pass
        except OSError:
            self.reply.clear()


class Listener:
    def __init__(self, port: int) -> None:
        self._socket = _socket.socket(_socket.AF_INET)
        self._socket.bind(("127.0.0.1", port))
        self._socket.listen(4096)
        self._socket.setblocking(False)
        self._peers: dict[int, _Peer] = {}
        self._count = self._held = 0

    def serve(self) -> None:
        """Until the input ends."""
        orders = bytearray()
        while True:
            poll, watched = select.poll(), {peer.socket.fileno(): peer for peer in self._peers.values() if peer.events}
            poll.register(0, select.POLLIN)
            if len(self._peers) < MAX_CONNECTIONS:
                poll.register(self._socket, select.POLLIN)
            for fd, peer in watched.items():
                poll.register(fd, peer.events)
            for fd, _ in poll.poll():
                if fd in watched:
                    self._attend(watched[fd])
                elif fd:
                    self._accept()
                elif block := os.read(0, BLOCK):
                    orders += block
                    for order in take_frames(orders):
                        self._obey(*order)
                else:
                    return

    def _accept(self) -> None:
        try:
            fd, _ = self._socket._accept()  # type: ignore[attr-defined]
        except OSError:  # the caller has gone, or the sandbox is out of memory for the moment
            return
        self._count += 1
        self._peers[self._count] = _Peer(self._count, fd)
        _tell(OPEN, self._count)

    def _attend(self, peer: _Peer) -> None:
        if not peer.silent:
            self._receive(peer)
        if peer.answered and peer.reply:
            peer.send()
        if peer.answered and not peer.events:
            self._peers.pop(peer.number).socket.close()

    def _receive(self, peer: _Peer) -> None:
        try:
            block = peer.socket.recv(BLOCK)
        except BlockingIOError:
            return
        except OSError:
            block = b""
        peer.silent = not block or self._held + len(block) > MAX_HELD
        if peer.answered:
            return
        if peer.silent:
            _tell(LAST, peer.number)
        else:
            peer.request.append(block)
            self._held += len(block)
            _tell(PART, peer.number, block)

    def _obey(self, kind: int, number: int, data: bytes) -> None:
        if kind == SYNC:
            _tell(SYNC, number, data)
            for waiting in [peer for peer in self._peers.values() if not peer.answered]:
                waiting.reply.clear()
                _tell(OPEN, waiting.number)
                for block in waiting.request:
                    _tell(PART, waiting.number, block)
                if waiting.silent:
                    _tell(LAST, waiting.number)
            _tell(SYNC, number)
        elif (peer := self._peers.get(number)) and not peer.answered:
            peer.reply += data
            if kind == LAST:
                self._held -= sum(map(len, peer.request))
                peer.answered, peer.request = True, []
