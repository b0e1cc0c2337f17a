"""The choice of node, with no clock and no I/O."""

import random
from collections import Counter, deque
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from dsec_schemas.nodes import HEARTBEAT_INTERVAL, Ask, Heartbeat, Placed, Share, Ticket
from dsec_schemas.sandboxes import Limits

SAMPLE = 3
"""The k of best-of-k."""

HEALTHY_FOR = 4 * HEARTBEAT_INTERVAL
IN_FLIGHT_FOR = 10.0
"""A placement that no heartbeat has counted by then was never ordered."""

WARM_BONUS = 4
"""A node that has the layers wins against one that holds up to this many sandboxes fewer."""

LAYERS_REMEMBERED = 4096
_LIMITS = tuple(Limits.model_fields.items())


@dataclass
class Node:
    beat: Heartbeat
    heard: float
    pending: deque[tuple[int, float, int]] = field(default_factory=deque)
    """Serial, time and count of our placements that heartbeats do not show yet."""
    in_flight: int = 0
    layers: dict[str, None] = field(default_factory=dict)

    def room(self, ask: Ask) -> int:
        return max(self.beat.room, self.beat.grader_room * ask.grader) - self.in_flight

    def load(self, layers: list[str]) -> float:
        warm = sum(layer in self.layers for layer in layers) / len(layers) if layers else 0
        return (self.beat.sandboxes + self.in_flight - WARM_BONUS * warm) / max(1, self.beat.capacity)

    def remember(self, layers: list[str]) -> None:
        for layer in layers:
            self.layers.pop(layer, None)
            self.layers[layer] = None
        while len(self.layers) > LAYERS_REMEMBERED:
            del self.layers[next(iter(self.layers))]


def unfit(node: Heartbeat, ask: Ask, reserved: Mapping[str, str]) -> str | None:
    """Why this node could never serve it."""
    if ask.node not in (None, node.node):
        return f"a fork starts on its parent's node, {ask.node}"
    if ask.node is None and node.node in reserved and reserved[node.node] not in ask.projects:
        return "it is reserved for another project"
    if ask.backend not in node.backends:
        return f"it has no {ask.backend} backend"
    if missing := ask.node_labels.items() - node.labels.items():
        return "it lacks the label {}={}".format(*min(missing))
    for name, limit in _LIMITS:  # a default is nobody's need, so a small node takes it
        if (wanted := getattr(ask.limits, name)) > (most := getattr(node.largest, name)) and wanted != limit.default:
            return f"{name}={wanted:,} is more than its {most:,}"
    return None


def _why(node: Node, count: int, ask: Ask, with_room: int, known: int) -> str:
    if ask.node:
        return "a fork starts on its parent's node"
    if with_room == 1:
        choice = "it was the only node" if known == 1 else f"of {known} nodes, it alone fitted and had room"
    else:
        choice = f"it was the least loaded of {min(SAMPLE, with_room)} drawn from the {with_room} that had room"
    held = node.beat.sandboxes + node.in_flight - count
    warm = ", and had the layers" if ask.layers and all(layer in node.layers for layer in ask.layers) else ""
    return f"{choice}; it held {held:,} of {node.beat.capacity:,}{warm}"


class Fleet:
    def __init__(self, placer: str, chance: random.Random, forget_after: float) -> None:
        self._placer, self._chance, self._forget_after = placer, chance, forget_after
        self._serial = 0
        self.nodes: dict[str, Node] = {}
        self._verdicts: dict[Hashable, dict[str, bool]] = {}
        """For each kind of ask since the last heartbeat, whether each node could serve it."""

    def hear(self, beat: Heartbeat, now: float) -> None:
        node = self.nodes.setdefault(beat.node, Node(beat, now))
        node.beat, node.heard = beat, now
        self._verdicts.clear()
        seen = beat.seen.get(self._placer, 0)
        while node.pending and (node.pending[0][0] <= seen or node.pending[0][1] < now - IN_FLIGHT_FOR):
            node.in_flight -= node.pending.popleft()[2]

    def place(self, ask: Ask, now: float, reserved: Mapping[str, str] = {}) -> Placed:
        """A project fills the nodes that are reserved for it before it takes shared ones."""
        known = [node for node in self.nodes.values() if now - node.heard < self._forget_after]
        if ask.backend != "simulated":  # stand-ins must not turn a wait for a real node into a refusal
            known = [node for node in known if "simulated" not in node.beat.backends]
        if not known:
            return Placed(waiting_for="a node to join the cluster")
        kind = ask.model_dump_json(exclude={"count", "layers", "avoid"}), *reserved.items()
        if not (fits := self._verdicts.get(kind)):
            fits = {name: not unfit(node.beat, ask, reserved) for name, node in self.nodes.items()}
            self._verdicts[kind] = fits
        if not (able := [node for node in known if fits[node.beat.node]]):
            reasons = [f"node {node.beat.node}: {unfit(node.beat, ask, reserved)}" for node in known[:3]]
            return Placed(never=f"no node could ever serve this request ({'; '.join(reasons)})")
        healthy = [node for node in able if now - node.heard < HEALTHY_FOR]
        open_nodes = [node for node in healthy if node.room(ask) > 0]
        open_nodes = [node for node in open_nodes if node.beat.node not in ask.avoid] or open_nodes
        shared: list[Node] = []
        if reserved:
            shared = [node for node in open_nodes if node.beat.node not in reserved]
            open_nodes = [node for node in open_nodes if node.beat.node in reserved]
        counts: Counter[str] = Counter()
        among = len(open_nodes), len(known)
        for _ in range(ask.count):
            if not open_nodes:
                open_nodes, shared = shared, []
            if not open_nodes:
                break
            sample = self._chance.sample(open_nodes, SAMPLE) if len(open_nodes) > SAMPLE else open_nodes
            best = min(sample, key=lambda node: node.load(ask.layers))
            best.in_flight += 1
            counts[best.beat.node] += 1
            if best.room(ask) <= 0:
                open_nodes = [node for node in open_nodes if node is not best]
        placed = Placed(shares=[self._share(self.nodes[key], count, ask, now, among) for key, count in counts.items()])
        if counts.total() < ask.count:
            reasons = [f"node {node.beat.node}: {node.beat.nearest_limit}" for node in healthy[:3]]
            placed.waiting_for = f"room ({'; '.join(reasons)})" if healthy else "a silent node to answer"
        return placed

    def _share(self, node: Node, count: int, ask: Ask, now: float, among: tuple[int, int]) -> Share:
        why = _why(node, count, ask, *among)
        self._serial += 1
        node.pending.append((self._serial, now, count))
        node.remember(ask.layers)
        return Share(node=node.beat.node, count=count, ticket=Ticket(placer=self._placer, serial=self._serial), why=why)
