"""What an operation has printed, in bounded memory."""

from dsec_schemas.trajectories import MAX_DATA

WINDOW = 2 << 20
"""How far a writer may run ahead of a reader that follows it, beyond what is kept anyway."""


class Copy:
    """All of a stream, or nothing of one that is too long for the trajectory."""

    def __init__(self) -> None:
        self.blocks: list[bytes] = []
        self._size = 0

    @property
    def whole(self) -> bool:
        return self._size <= MAX_DATA

    def append(self, data: bytes) -> None:
        self._size += len(data)
        if self.whole:
            self.blocks.append(data)
        else:
            self.blocks.clear()


class Output:
    """The first and the last bytes of a stream, addressed by their offsets in the whole.

    While `unread` is set, nothing from that offset on is dropped; the writer must wait when it is `full`.
    """

    def __init__(self, keep: int) -> None:
        self._head_limit = keep // 2
        self._tail_limit = keep - self._head_limit
        self._head, self._tail = bytearray(), bytearray()
        self.total = 0
        self.unread: int | None = None

    def __len__(self) -> int:
        return len(self._head) + len(self._tail)

    def __bytes__(self) -> bytes:
        return b"".join(self.kept())

    def kept(self) -> tuple[bytes, bytes]:
        """The head and the tail, as a reader gets them who comes at the end."""
        return bytes(self._head), bytes(memoryview(self._tail)[max(0, len(self._tail) - self._tail_limit) :])

    @property
    def full(self) -> bool:
        return len(self._tail) - self._tail_limit >= WINDOW

    def append(self, data: bytes) -> None:
        room = self._head_limit - len(self._head)
        self._head += data[:room]
        self._tail += memoryview(data)[room:]
        self.total += len(data)
        self.follow(self.unread)

    def follow(self, unread: int | None) -> None:
        self.unread = unread
        needed = self._tail_limit if unread is None else max(self._tail_limit, self.total - unread)
        del self._tail[: max(0, len(self._tail) - needed)]

    def read(self, offset: int, size: int) -> tuple[int, bytearray]:
        """Up to `size` bytes from `offset`, or from the next offset that is still held. Returns that too."""
        if offset < len(self._head):
            return offset, self._head[offset : offset + size]
        first = self.total - len(self._tail)
        offset = min(max(offset, first), self.total)
        return offset, self._tail[offset - first : offset - first + size]
