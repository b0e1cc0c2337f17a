"""`python -m dsec_imagefs.check STORE`: try a layer store as imagefs uses it, and time it."""

import os
import random
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from dsec_imagefs.blobs import BLOB_SIZE
from dsec_imagefs.stores import Span, Store, open_store
from dsec_schemas.errors import Error
from dsec_schemas.fields import KIB, MIB, new_id

_READS = {"DirectoryStore": "POSIX reads", "UsrbioStore": "USRBIO reads", "S3Store": "S3 range requests"}


def exercise(store: Store) -> Iterator[str]:
    """A line for each step that works. Raises `OSError` at the first that does not."""
    key, data = f"check/{new_id()}", os.urandom(BLOB_SIZE)

    def timed_read(offset: int, length: int) -> float:
        began = time.perf_counter()
        found = store.read([Span(key, offset, length)])
        elapsed = time.perf_counter() - began
        if found != [data[offset : offset + length]]:
            raise OSError(f"the {length:,} bytes at {offset:,} came back changed")
        return elapsed

    store.prepare("check")
    began = time.perf_counter()
    store.put(key, data)
    try:
        yield f"writing a blob of {BLOB_SIZE // MIB} MiB: {BLOB_SIZE / 1e6 / (time.perf_counter() - began):,.0f} MB/s"
        if store.sizes("check").get(key) != len(data):
            raise OSError("a new object is not listed with its size")
        times = [timed_read(random.randrange(BLOB_SIZE - MIB), 128 * KIB) * 1000 for _ in range(50)]
        yield f"reading 128 KiB: {statistics.median(times):.2f} ms, and {max(times):.2f} ms at worst"
        began = time.perf_counter()
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(lambda offset: timed_read(offset, 4 * MIB), range(0, BLOB_SIZE, 4 * MIB)))
        yield f"reading 8 x 4 MiB at once: {BLOB_SIZE / 1e6 / (time.perf_counter() - began):,.0f} MB/s"
    finally:
        store.delete(key)
    if key in store.sizes("check"):
        raise OSError("a deleted object is still listed")
    yield "listing and deleting"


def main(url: str) -> int:
    try:
        store = open_store(url)
        print(f"ok      store: {_READS[type(store).__name__]}")
        for line in exercise(store):
            print(f"ok      store: {line}", flush=True)
    except (Error, OSError) as error:
        print(f"FAILED  store: {error}")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
