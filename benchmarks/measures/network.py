"""A download through an allow rule, against the same download made on the node.

The cluster, the server and the node's client share a network namespace that has no uplink.
"""

import json
import os
import socketserver
import statistics
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from benchmarks.harness.bench import Bench
from benchmarks.harness.report import Figure
from benchmarks.systems.sdk import CLI
from dsec_common import linux

_ADDRESS, _PORT = "10.9.9.1", 8000
_BLOCK = os.urandom(1 << 20)
_CLIENT = f"""
import socket, sys, time
def fetch(mebibytes, buffer=bytearray(1 << 20)):
    start, size = time.perf_counter(), 0
    with socket.create_connection(("{_ADDRESS}", {_PORT})) as server:
        server.sendall(b"%d\\n" % mebibytes)
        while done := server.recv_into(buffer):
            size += done
    assert size == mebibytes << 20
    return time.perf_counter() - start
print(fetch(int(sys.argv[1])), sorted(fetch(0) for _ in range(101))[50])
"""


class _Sender(socketserver.StreamRequestHandler):
    def handle(self) -> None:
        for _ in range(int(self.rfile.readline())):
            self.wfile.write(_BLOCK)


def _measure(bench: Bench) -> list[Figure]:
    linux.unshare(linux.CLONE_NEWNET)
    subprocess.run(f"ip link set lo up && ip address add {_ADDRESS} dev lo", shell=True, check=True)
    services = json.dumps({"files": {"hosts": [f"{_ADDRESS}:{_PORT}"]}})
    env = {name: value for name, value in os.environ.items() if name not in ("DSEC_URL", "DSEC_TOKEN")}
    env |= {"DSEC_HOME": str(bench.work / "home"), "DSEC_NETWORK_SERVICES": services}
    size, rounds, figures = bench.size(2048, 64), bench.size(5, 1), []
    ways = {"direct": [sys.executable], "dsec": [*CLI, "run", "--network", "files", "python", "--", "python"]}
    with socketserver.TCPServer((_ADDRESS, _PORT), _Sender) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            subprocess.run([*CLI, "up", "--detach"], env=env, check=True, stdout=subprocess.DEVNULL)
            for way, python in ways.items():
                bench.guard.check()
                argv = [*python, "-c", _CLIENT, str(size)]
                runs = [subprocess.check_output(argv, env=env, stdin=subprocess.DEVNULL).split() for _ in range(rounds)]
                download, request = (statistics.median(map(float, column)) for column in zip(*runs, strict=True))
                basis = f"{size:,} MiB, median of {rounds}"
                figures.append(Figure("Download", way, (size << 23) / download / 10**9, "Gbit/s", basis))
                figures.append(Figure("Connect, ask and close, p50", way, request * 1000, "ms", f"n={101 * rounds}"))
        finally:
            server.shutdown()
            subprocess.run([*CLI, "down"], env=env, check=True, stdout=subprocess.DEVNULL)
    return figures


def dsec(bench: Bench) -> Iterator[Figure]:
    with ThreadPoolExecutor(1) as thread:  # the namespace is this thread's alone
        yield from thread.submit(_measure, bench).result()
