"""The benchmark's network."""

import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.harness import network


def test_the_slow_link_carries_everything_and_is_never_faster_than_it_says():
    data, home = os.urandom(2**24), os.readlink("/proc/thread-self/ns/net")
    with network.two_hosts() as hosts, ThreadPoolExecutor(1) as pool:
        with network.on(hosts.server):
            listener = socket.create_server((network.SLOW.server, 80))
        start = time.monotonic()
        with network.on(hosts.node):
            sender = socket.create_connection((network.SLOW.server, 80), timeout=20)
        assert time.monotonic() - start >= 2 * network.DELAY
        with listener, sender, listener.accept()[0] as receiver, receiver.makefile("rb") as incoming:
            pool.submit(sender.sendall, data)
            assert incoming.read(len(data)) == data
        assert time.monotonic() - start >= len(data) * 8 / network.RATE
    assert os.readlink("/proc/thread-self/ns/net") == home
