"""A slow cable between two TUN devices, as a process. The kernel's own, netem, is missing on many hosts.

Arguments: the two descriptors, bits a second, and seconds of delay in each direction. TCP's large segments
pass whole, so a gigabit costs a few thousand calls a second, and leaves the cores to what is being measured.
"""

import contextlib
import os
import select
import sys
import time
from collections import deque

_BUFFER = 0.02
"""Seconds of traffic that may queue. Past that, packets are dropped, as in a switch."""
_FRAMING = 1538 / 1448
"""Bytes on an Ethernet cable for each that TCP carries."""


def carry(ends: tuple[int, int], rate: float, delay: float) -> None:
    other = dict(zip(ends, reversed(ends), strict=True))
    flying: dict[int, deque[tuple[float, bytes]]] = {end: deque() for end in ends}
    busy_until = dict.fromkeys(ends, 0.0)
    while True:
        for end, packets in flying.items():
            while packets and packets[0][0] <= time.monotonic():
                os.write(other[end], packets.popleft()[1])
        due = [max(0, packets[0][0] - time.monotonic()) for packets in flying.values() if packets]
        for end in select.select(ends, [], [], min(due, default=None))[0]:
            with contextlib.suppress(BlockingIOError):
                while packet := os.read(end, 2**16 + 256):
                    if busy_until[end] < (now := time.monotonic()) + _BUFFER:
                        busy_until[end] = max(now, busy_until[end]) + len(packet) * _FRAMING * 8 / rate
                        flying[end].append((busy_until[end] + delay, packet))


if __name__ == "__main__":
    os.nice(-20)  # a real cable does not wait for a core
    carry((int(sys.argv[1]), int(sys.argv[2])), float(sys.argv[3]), float(sys.argv[4]))
