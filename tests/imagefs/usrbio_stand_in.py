"""A stand-in for 3FS's `hf3fs_fuse.io`, over ordinary files. It is not 3FS.

It enforces the documented rules, and does what the real one may: it reads short and answers out of order.
"""

import errno
import os
import random
import threading
from dataclasses import dataclass


@dataclass
class Slice:
    memory: memoryview
    start: int
    stop: int
    result: int = 0
    userdata: object = None


class Vector:
    def __init__(self, shared):
        assert os.path.exists(f"/dev/shm/{shared.name}"), "3FS opens the memory by its name"
        self.memory = shared.buf

    def __getitem__(self, span):
        assert 0 <= span.start < span.stop <= len(self.memory)
        return Slice(self.memory, span.start, span.stop)


class Ring:
    def __init__(self, binding, entries, io_depth):
        self.binding, self.entries, self.io_depth = binding, entries, io_depth
        self.thread, self.prepared, self.submitted = None, [], []

    def prepare(self, piece, read, fd, offset, userdata=None):
        self.thread = self.thread or threading.get_ident()
        assert self.thread == threading.get_ident(), "one thread submits to a ring"
        assert read and fd in self.binding.registered
        queued = [other for other, _, _ in self.prepared + self.submitted]
        assert len(queued) < self.entries, "the ring is full"
        assert all(other.stop <= piece.start or piece.stop <= other.start for other in queued)
        piece.userdata = userdata
        self.prepared.append((piece, fd, offset))
        return self

    def submit(self):
        assert self.io_depth <= 0 or len(self.prepared) % self.io_depth == 0, "this would wait for a full batch"
        self.binding.batches.append(len(self.prepared))
        self.submitted, self.prepared = self.submitted + self.prepared, []
        return self

    def wait(self, *, min_results):
        assert 0 < min_results <= len(self.submitted), "this would wait for ever"
        self.binding.random.shuffle(self.submitted)
        done, self.submitted = self.submitted[:min_results], self.submitted[min_results:]
        for piece, fd, offset in done:
            assert fd in self.binding.registered
            length = piece.stop - piece.start
            data = os.pread(fd, self.binding.random.choice([length, length // 2 + 1]), offset)
            piece.memory[piece.start : piece.start + len(data)] = data
            piece.result = -errno.EIO if self.binding.failing else len(data)
        return [piece for piece, _, _ in done]


class Binding:
    def __init__(self, mount_point):
        self.mount_point = str(mount_point)
        self.registered, self.batches = {}, []
        self.random = random.Random(0)
        self.failing = False

    def extract_mount_point(self, path):
        return self.mount_point if path.startswith(self.mount_point) else None

    def register_fd(self, fd):
        assert fd not in self.registered
        self.registered[fd] = os.fstat(fd).st_ino

    def deregister_fd(self, fd):
        assert self.registered.pop(fd) == os.fstat(fd).st_ino, "deregister before closing"

    def make_iovec(self, shared, mount_point):
        assert mount_point == self.mount_point
        return Vector(shared)

    def make_ioring(self, mount_point, entries, for_read=True, io_depth=0):
        assert mount_point == self.mount_point and for_read
        return Ring(self, entries, io_depth)
