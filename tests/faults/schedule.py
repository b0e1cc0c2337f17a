"""Which faults a seed brings, and when.

Four lanes run side by side: the bus, the control services, the nodes, and drains. Faults in one lane never overlap,
so two of the three servers are always whole.
"""

import random
import signal
import time
from dataclasses import dataclass

from tests.faults.hosts import ADDRESSES, CONTROLS, NODE_TIMEOUT, NODES

WINDOW = 8
"""Seconds within which faults begin."""
BRIEF, LONG = (0.5, 3), (NODE_TIMEOUT + 1, NODE_TIMEOUT + 4)


@dataclass
class Fault:
    kind: str
    """One can `kill` or `stall` a process, `cut` a host off, `split` a control host from its peers, or `drain`."""
    host: str
    process: str = ""
    at: float = 0
    seconds: float = 0
    began: float | None = None
    ended: float | None = None

    def __str__(self):
        return f"{self.kind} {self.process and self.process + '@'}{self.host}" + f" {self.seconds:.0f}s" * bool(
            self.seconds
        )


def _length(rng):
    return rng.uniform(*rng.choice([BRIEF, BRIEF, LONG]))


def _of_bus(rng):
    kind, host = rng.choice(["kill", "kill", "stall", "cut", "cut", "split"]), rng.choice(CONTROLS)
    return Fault(kind, host, "nats" * (kind in ("kill", "stall")), seconds=0 if kind == "kill" else _length(rng))


def _of_service(rng):
    process = rng.choice(["lifecycle"] * 5 + ["placement", "placement", "projects", "rollouts", "gateway"])
    kind = rng.choice(["kill", "kill", "stall"])
    return Fault(kind, rng.choice(CONTROLS), process, seconds=0 if kind == "kill" else _length(rng))


def _of_node(rng):
    kind, host = rng.choice(["kill", "kill", "kill", "stall", "cut"]), rng.choice(NODES)
    if kind == "kill":
        return Fault(kind, host, rng.choice(["nodeagent"] * 3 + ["imagefs", "imagefs", "keeper", "fuse", "launcher"]))
    process = rng.choice(["nodeagent", "imagefs", "keeper"]) if kind == "stall" else ""
    return Fault(kind, host, process, seconds=_length(rng))


def _drains(rng):
    drain = Fault("drain", rng.choice(NODES), at=rng.uniform(1, WINDOW), seconds=rng.uniform(*BRIEF))
    return [drain] * rng.randrange(2)


def lanes(seed):
    rng, planned = random.Random(seed), []
    for draw, rest in ((_of_bus, 6), (_of_service, 1), (_of_node, 2)):
        planned.append([])
        at = rng.uniform(1, 5)
        while at < WINDOW:
            planned[-1].append(fault := draw(rng))
            fault.at = at
            at += fault.seconds + rest + rng.uniform(0, 3)
    return [*planned, _drains(rng)]


def _harm(hosts, fault):
    if fault.kind == "drain":
        return hosts.drained(fault.host)
    if fault.process:
        return hosts.signalled(fault.host, fault.process, signal.SIGKILL if fault.kind == "kill" else signal.SIGSTOP)
    others = CONTROLS if fault.kind == "split" else ADDRESSES
    return hosts.cut(fault.host, [name for name in others if name != fault.host])


def inflict(hosts, lane):
    start = time.time()
    for fault in lane:
        time.sleep(max(0, start + fault.at - time.time()))
        fault.began = time.time()
        with _harm(hosts, fault):
            time.sleep(fault.seconds)
        fault.ended = time.time()
