"""The choice of node, with no clock and no I/O."""

import math
import operator
import random
from collections import Counter, deque
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from dsec_schemas.nodes import HEARTBEAT_INTERVAL, OVERFLOW, Ask, Heartbeat, NodeInfo, Placed, Share, Ticket, stack_of
from dsec_schemas.sandboxes import Limits

SAMPLE = 3
"""The k of best-of-k."""

NODES_FOR_EACH_IN_A_RUN, LONGEST_RUN, RUNS_IN_A_NODE = 16, 10, 400
"""In a large fleet a chosen node takes a run of like sandboxes. They share one fetch of their layers, and one wake-up
of its consumer, which costs NATS more the more nodes there are."""

HEALTHY_FOR = 4 * HEARTBEAT_INTERVAL
IN_FLIGHT_FOR = 10.0
"""A placement that no heartbeat has counted by then was never ordered."""

WARM_BONUS = 4
"""A node that has the layers wins against one that holds up to this many sandboxes fewer."""

HOME_BONUS, HOME_FACTOR = 32, 1.25
"""A fork stays on its parent's node, where it needs no copy, until that is this many times as loaded as another
and holds this many sandboxes more."""

OVERFLOW_ABOVE = 0.8

LAYERS_REMEMBERED, VERDICTS_REMEMBERED = 4096, 256
_FIT = operator.attrgetter("backends", "labels", "largest")
"""What `unfit` reads of a heartbeat."""
_LIMITS = tuple(Limits.model_fields.items())


@dataclass(eq=False)
class Node:
    beat: Heartbeat
    heard: float
    pending: deque[tuple[int, float, int]] = field(default_factory=deque)
    """Serial, time and count of our placements that heartbeats do not show yet."""
    in_flight: int = 0
    layers: dict[str, None] = field(default_factory=dict)

    @property
    def held(self) -> int:
        return self.beat.sandboxes + self.in_flight

    @property
    def overflow(self) -> bool:
        return OVERFLOW in self.beat.labels

    def keeps_fork(self, other: "Node") -> bool:
        return (self.held - HOME_BONUS) / max(1, self.beat.capacity) < HOME_FACTOR * other.load([])

    def info(self, now: float) -> NodeInfo:
        beat = self.beat
        heard = "ready" if not beat.drained else "draining" if beat.sandboxes else "drained"
        fields = beat.model_dump(include={"sandboxes", "room", "nearest_limit", "backends", "labels"})
        return NodeInfo(name=beat.node, state=heard if now - self.heard < HEALTHY_FOR else "silent", **fields)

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
    if ask.grader and ask.node not in (None, node.node):
        return f"a grader starts beside its sandbox, on {ask.node}"
    if ask.node != node.node and node.node in reserved and reserved[node.node] not in ask.projects:
        return "it is reserved for another project"
    if ask.backend not in node.backends:
        return f"it has no {ask.backend} backend"
    if missing := ask.node_labels.items() - node.labels.items():
        return "it lacks the label {}={}".format(*min(missing))
    for name, limit in _LIMITS:  # a default is nobody's need, so a small node takes it
        if (wanted := getattr(ask.limits, name)) > (most := getattr(node.largest, name)) and wanted != limit.default:
            return f"{name}={wanted:,} is more than its {most:,}"
    return None


class Tier(NamedTuple):
    """Nodes to choose among, for at most `limit` sandboxes."""

    nodes: list[Node]
    limit: float = math.inf
    spilled: str = ""
    """Why, if these are overflow nodes."""


def _why(node: Node, count: int, ask: Ask, tier: Tier, known: int) -> str:
    with_room = len(tier.nodes)
    if ask.node == node.beat.node:
        return "a grader starts beside its sandbox" if ask.grader else "it holds the parent, and had room"
    if tier.spilled:
        choice = f"it is an overflow node, and {tier.spilled}"
    elif with_room == 1:
        choice = "it was the only node" if known == 1 else f"of {known} nodes, it alone fitted and had room"
    else:
        choice = f"it was the least loaded of {min(SAMPLE, with_room)} drawn from the {with_room} that had room"
    away = f"the parent's node, {ask.node}, had no room or was much busier; " if ask.node else ""
    warm = ", and had the layers" if ask.layers and all(layer in node.layers for layer in ask.layers) else ""
    return f"{away}{choice}; it held {node.held - count:,} of {node.beat.capacity:,}{warm}"


def _lack(node: Node, ask: Ask) -> str:
    if stack_of(ask.layers) in node.beat.out_of_reach:
        return "its store lacks the layers"
    return "it is kept for overflow" if node.overflow and node.room(ask) > 0 else node.beat.nearest_limit


class Fleet:
    def __init__(
        self, placer: str, chance: random.Random, forget_after: float, overflow_above: float = OVERFLOW_ABOVE
    ) -> None:
        self._placer, self._chance, self._forget_after = placer, chance, forget_after
        self._overflow_above, self._has_overflow = overflow_above, False
        self._heard, self._sure_from = -math.inf, -math.inf
        self._serial = 0
        self.nodes: dict[str, Node] = {}
        self._verdicts: dict[Hashable, dict[str, bool]] = {}
        """For each kind of ask, whether each node could serve it."""

    def doubt(self, now: float) -> None:
        """It may have missed heartbeats, so for a while a node that it does not know may yet be there."""
        self._sure_from = now + HEALTHY_FOR

    def hear(self, beat: Heartbeat, now: float) -> None:
        if self.nodes and now - self._heard > HEALTHY_FOR:
            self.doubt(now)
        self._heard = now
        node = self.nodes.get(beat.node)
        if not node or _FIT(node.beat) != _FIT(beat) or len(self._verdicts) > VERDICTS_REMEMBERED:
            self._verdicts.clear()
        if not node:
            node = self.nodes[beat.node] = Node(beat, now)
        node.beat, node.heard = beat, now
        self._has_overflow |= node.overflow
        seen = beat.seen.get(self._placer, 0)
        while node.pending and (node.pending[0][0] <= seen or node.pending[0][1] < now - IN_FLIGHT_FOR):
            node.in_flight -= node.pending.popleft()[2]

    def known(self, now: float) -> list[Node]:
        return [node for node in self.nodes.values() if now - node.heard < self._forget_after]

    def place(self, ask: Ask, now: float, reserved: Mapping[str, str] = {}) -> Placed:
        """A project fills the nodes that are reserved for it before it takes shared ones."""
        known = self.known(now)
        if ask.backend != "simulated":  # stand-ins must not turn a wait for a real node into a refusal
            known = [node for node in known if "simulated" not in node.beat.backends]
        if not known:
            return Placed(waiting_for="a node to join the cluster")
        sure = self._sure_from <= now <= self._heard + HEALTHY_FOR
        if ask.grader and sure and all(node.beat.node != ask.node for node in known):
            ask = ask.model_copy(update={"node": None})  # any node can find that its sandbox was lost, and say so
        kind = ask.model_dump_json(exclude={"count", "layers", "avoid"}), *reserved.items()
        if not (fits := self._verdicts.get(kind)):
            fits = {name: not unfit(node.beat, ask, reserved) for name, node in self.nodes.items()}
            self._verdicts[kind] = fits
        if not (able := [node for node in known if fits[node.beat.node]]):
            reasons = [f"node {node.beat.node}: {unfit(node.beat, ask, reserved)}" for node in known[:3]]
            if not sure:
                return Placed(waiting_for=f"a node that can serve it ({'; '.join(reasons)})")
            return Placed(never=f"no node could ever serve this request ({'; '.join(reasons)})")
        healthy = [node for node in able if now - node.heard < HEALTHY_FOR]
        placed, left = Placed(), ask.count
        for tier in self._tiers(ask, healthy, reserved):
            for name, count in self._fill(ask, tier, int(min(left, tier.limit)), healthy).items():
                why = _why(self.nodes[name], count, ask, tier, len(known))
                placed.shares.append(self._share(self.nodes[name], count, ask, now, why))
                left -= count
            if not left:
                return placed
        reasons = [f"node {node.beat.node}: {_lack(node, ask)}" for node in healthy[:3]]
        placed.waiting_for = f"room ({'; '.join(reasons)})" if healthy else "a silent node to answer"
        return placed

    def _tiers(self, ask: Ask, nodes: list[Node], reserved: Mapping[str, str]) -> Iterator[Tier]:
        """In the order in which they fill. Each is worked out once the one before has had its share."""
        overflow = [node for node in nodes if node.overflow] if self._has_overflow else []
        regular = [node for node in nodes if not node.overflow] if overflow else nodes
        shunned = set(ask.avoid)
        if shunned and not any(node.room(ask) > 0 and node.beat.node not in shunned for node in regular or nodes):
            shunned.clear()

        def with_room(some: Iterable[Node]) -> list[Node]:
            return [node for node in some if node.room(ask) > 0 and node.beat.node not in shunned]

        if reserved:
            yield Tier(with_room(node for node in regular if node.beat.node in reserved))
        if overflow:
            working = [node for node in regular if not node.beat.drained]
            most = sum(node.beat.capacity if node.beat.most is None else node.beat.most for node in working)
            mark = math.ceil(most * self._overflow_above)
            yield Tier(with_room(regular), max(0, mark - sum(node.held for node in working)))
            if (held := sum(node.held for node in working)) >= mark:
                full = (
                    f"the others were {held / most:.0%} full (they spill at {self._overflow_above:.0%})" if most else ""
                )
                in_reach = (node for node in overflow if stack_of(ask.layers) not in node.beat.out_of_reach)
                yield Tier(with_room(in_reach), spilled=full or "no other could take it")
        yield Tier(with_room(regular))

    def _fill(self, ask: Ask, tier: Tier, count: int, healthy: list[Node]) -> Counter[str]:
        counts: Counter[str] = Counter()
        nodes, home = tier.nodes, self.nodes.get(ask.node or "")
        if home and (home not in healthy or ask.node in ask.avoid or (home.overflow and not tier.spilled)):
            home = None
        run = 1 if home else min(len(nodes) // NODES_FOR_EACH_IN_A_RUN, LONGEST_RUN)
        while count and nodes:
            sample = self._chance.sample(nodes, SAMPLE) if len(nodes) > SAMPLE else nodes
            best = min(sample, key=lambda node: node.load(ask.layers))
            # What one other node has refused, the next may too: a copy can fail where a fork at home cannot.
            if home and home.room(ask) > 0 and (ask.avoid or home.keeps_fork(best)):
                best = home
            share = max(1, min(run, count, best.room(ask), best.beat.capacity // RUNS_IN_A_NODE))
            best.in_flight += share
            counts[best.beat.node] += share
            count -= share
            if best.room(ask) <= 0:
                nodes = [node for node in nodes if node is not best]
        return counts

    def _share(self, node: Node, count: int, ask: Ask, now: float, why: str) -> Share:
        self._serial += 1
        node.pending.append((self._serial, now, count))
        node.remember(ask.layers)
        return Share(node=node.beat.node, count=count, ticket=Ticket(placer=self._placer, serial=self._serial), why=why)
