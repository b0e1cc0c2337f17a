"""What an operation has printed, in bounded memory."""

from dsec_schemas.trajectories import MAX_DATA

WINDOW = 2 << 20
"""How far a writer may run ahead of a reader that follows it, beyond what is kept anyway."""
BLOCK = 1 << 16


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
        self._head = bytearray()
        self._tail: list[bytes | bytearray] = []
        """Blocks as they came, since one long buffer would be copied again and again as its front is cut."""
        self._first = self._held = 0
        """The offset of the first block, and the first offset of the tail that counts as held."""
        self.total = 0
        self.unread: int | None = None

    def __len__(self) -> int:
        return len(self._head) + self.total - self._held

    def __bytes__(self) -> bytes:
        return b"".join(self.kept())

    def kept(self) -> tuple[bytes, bytes]:
        """The head and the tail, as a reader gets them who comes at the end."""
        return bytes(self._head), self._between(max(self._held, self.total - self._tail_limit), self.total)

    @property
    def full(self) -> bool:
        return self.total - self._held - self._tail_limit >= WINDOW

    def append(self, data: bytes) -> None:
        self.total += len(data)
        if room := self._head_limit - len(self._head):
            self._head += data[:room]
            self._first = self._held = len(self._head)
            data = data[room:]
        if len(data) >= BLOCK:
            self._tail.append(data)
        elif self._tail and isinstance(last := self._tail[-1], bytearray) and len(last) < BLOCK:
            last += data
        elif data:
            self._tail.append(bytearray(data))
        self.follow(self.unread)

    def restore(self, head: bytes, tail: bytes, total: int, unread: int | None) -> None:
        """Make an empty one hold what another did."""
        self._head, self._tail, self.total = bytearray(head), [tail], total
        self._first = self._held = total - len(tail)
        self.follow(unread)

    def follow(self, unread: int | None) -> None:
        self.unread = unread
        self._held = max(self._held, min(self.total - self._tail_limit, self.total if unread is None else unread))
        while self._tail and self._first + len(self._tail[0]) <= self._held:
            self._first += len(self._tail.pop(0))

    def read(self, offset: int, size: int) -> tuple[int, bytes | bytearray]:
        """Up to `size` bytes from `offset`, or from the next offset that is still held. Returns that too."""
        if offset < len(self._head):
            return offset, self._head[offset : offset + size]
        offset = min(max(offset, self._held), self.total)
        return offset, self._between(offset, offset + size)

    def _between(self, start: int, end: int) -> bytes:
        parts, at = [], self._first
        for block in self._tail:
            if start < at + len(block) and at < end:
                parts.append(memoryview(block)[max(0, start - at) : end - at])
            at += len(block)
        return b"".join(parts)
