"""Seeded cases for decoders. Each must give a right value or a clear error, in bounded time and memory.

Case `n` of a test depends on `n` alone. With `DSEC_FUZZ_SECONDS`, each test goes on for that much CPU time, and
`DSEC_FUZZ_FIRST` is the case to begin at.
"""

import contextlib
import itertools
import os
import random
import re
import signal
import traceback
from pathlib import Path

SECONDS, FIRST = float(os.environ.get("DSEC_FUZZ_SECONDS", 0)), int(os.environ.get("DSEC_FUZZ_FIRST", 0))
CASE_SECONDS, CASE_MEMORY = 3, 512 * 2**20
EDGES = [0, 1, 2, 127, 128, 255, 256, 511, 512, 4095, 4096, 65535, 2**31 - 1, 2**31, 2**32 - 1, 2**63 - 1, 2**64 - 1]


class TooSlow(BaseException):
    """No decoder's handler catches it."""


def _memory(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def _cpu():
    """With that of the programs that a case runs."""
    return sum(os.times()[:4])


@contextlib.contextmanager
def in_time():
    """By CPU time, so a busy machine makes no difference."""

    def expire(*_):
        raise TooSlow(f"one input took over {CASE_SECONDS} s")

    before = signal.signal(signal.SIGPROF, expire)
    signal.setitimer(signal.ITIMER_PROF, CASE_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)


def fuzz(cases):
    """Makes a test of `case(chance)`. It reports the first case of each kind of failure."""

    def decorate(case):
        def test():
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak
            held, end, failures = _memory("VmRSS"), _cpu() + SECONDS, {}
            for done in itertools.count():
                if done >= cases and _cpu() >= end:
                    break
                try:
                    with in_time():
                        case(random.Random(FIRST + done))
                except (Exception, TooSlow) as error:
                    error.add_note(f"DSEC_FUZZ_FIRST={FIRST + done}")
                    failures.setdefault((type(error), *traceback.extract_tb(error.__traceback__)[-1][:2]), error)
            print(f"{case.__name__}: {done:,} cases")
            if failures:
                raise BaseExceptionGroup(case.__name__, list(failures.values()))
            assert _memory("VmHWM") - held < CASE_MEMORY

        return test

    return decorate


def mutate(chance, data, words=()):
    """A few changes: to a byte, a number, a run of bytes or the length. `words` mean something to the decoder."""
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 3, 8])):
        at, size = chance.randint(0, len(data)), chance.choice([1, 2, 4, 8])
        match chance.randrange(12):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + size]
            case 2:
                data[at:at] = data[at : at + size] * chance.choice([1, 2, 300])
            case 3 | 4:
                number = chance.choice(EDGES) % 256**size
                data[at : at + size] = number.to_bytes(size, chance.choice(["little", "big"]))
            case 5 | 6 | 7 | 8 if words:
                data[at : at + chance.choice([0, size])] = chance.choice(words)
            case _:
                data[at : at + 1] = chance.randbytes(1)
    return bytes(data)


def soup(chance, words, most=12):
    """Words of one type, text or bytes, end to end."""
    return words[0][:0].join(chance.choices(words, k=chance.randint(0, most)))


def pieces(chance, data):
    """Cut anywhere. None is empty."""
    cuts = sorted({0, len(data), *(chance.randint(0, len(data)) for _ in range(chance.randrange(6)))})
    return [data[start:end] for start, end in itertools.pairwise(cuts)]


def plain_value(chance, depth=0):
    """Any JSON."""
    match chance.randrange(6 if depth < 3 else 4):
        case 0:
            return chance.choice([None, True, False, 0.5, -1e308])
        case 1:
            return chance.choice([1, -1]) * chance.choice(EDGES)
        case 2 | 3:
            return soup(chance, ["a", "/", "..", "\0", "é", ":", "@0", "sha256:", "0" * 64, "exited"], 3)
        case 4:
            return [plain_value(chance, depth + 1) for _ in range(chance.randrange(3))]
    return {chance.choice("abc"): plain_value(chance, depth + 1) for _ in range(chance.randrange(3))}


def mutate_json(chance, value):
    """With one part replaced or left out."""
    if not (value and isinstance(value, dict | list)) or chance.random() < 0.15:
        return plain_value(chance)
    value, key = value.copy(), chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if chance.random() < 0.15:
        del value[key]
    else:
        value[key] = mutate_json(chance, value[key])
    return value
