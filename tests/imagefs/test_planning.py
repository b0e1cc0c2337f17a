"""Which bytes are read from the store, and which stay in the cache."""

import random
import zlib

import pytest

from dsec_imagefs import cache, chunks
from dsec_imagefs.fetcher import plan
from dsec_imagefs.index import Index, Location, Row
from dsec_imagefs.readahead import Streams


@pytest.mark.parametrize("seed", range(10))
def test_a_plan_yields_exactly_the_wanted_chunks(seed):
    choose = random.Random(seed)
    blobs, wanted, frames = {}, {}, {}
    for name in "ab":
        blobs[name] = bytearray()
        for number in range(200):
            frame, key = choose.randbytes(choose.randrange(1, 60_000)), f"{name}{number}".encode()
            if choose.random() < (seed + 1) / 10:
                wanted[key], frames[key] = Location(name, len(blobs[name]), len(frame), zlib.crc32(frame)), frame
            blobs[name] += frame
    found = {}
    for batch in plan(wanted):
        good, damage = batch.split([blobs[key][offset : offset + length] for key, offset, length in batch.spans])
        assert damage is None and batch.size < 5 * 2**20
        found |= good
    assert found == frames


def test_neighbours_come_in_one_read():
    places = [("a", 100), ("a", 0), ("a", 1000), ("a", 10**6), ("b", 0)]
    (batch,) = plan({bytes([number]): Location(*place, 100, 0) for number, place in enumerate(places)})
    assert batch.spans == [("a", 0, 1100), ("a", 10**6, 100), ("b", 0, 100)]


def test_a_forward_reader_soon_stops_missing_and_a_random_one_fetches_little():
    rows = [Row(bytes(32), chunks.MAX_SIZE, Location("b", 0, 0, 0))] * 4000
    index = Index.of(rows, [chunks.pack(bytes(4096))])

    def replay(numbers):
        streams, fetched, misses = Streams(2**30), set(), 0
        for number in numbers:
            missed = number not in fetched
            misses += missed
            fetched.update(streams.advance(index, number, missed))
        return misses, len(fetched)

    assert replay(range(1, 4000))[0] <= 5
    assert replay(range(1, 4000, 100)) == (40, 80)


def test_the_cache_drops_what_was_used_longest_ago_also_after_a_restart(tmp_path):
    files = cache.Cache(tmp_path, 3 * 4096)
    for name in "abc":
        files.put(f"0/{name}", b"x")
    files.touch("0/a")
    files.put("0/d", b"x")
    assert [name for name in "abcd" if files.has(f"0/{name}")] == ["a", "c", "d"]
    smaller = cache.Cache(tmp_path, 2 * 4096)
    smaller.put("1/e", b"x")
    smaller.scan()
    assert smaller.has("1/e") and len(list(tmp_path.glob("*/*"))) == 2
