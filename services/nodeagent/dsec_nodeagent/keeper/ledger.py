"""Which operations a sandbox has seen, so that none runs twice."""

import time

from dsec_nodeagent.keeper.operation import Operation
from dsec_schemas.errors import NotFound

MAX_RESULTS, MAX_RESULT_BYTES, MIN_RESULT_AGE = 256, 64 << 20, 60.0
"""Past either limit the oldest uncollected results go, once nobody has asked for them for this long."""

MAX_FORGOTTEN = 128


class Ledger:
    """An operation is held, then forgotten by name, and at last only as "no later than this" for its client."""

    def __init__(self) -> None:
        self.held: dict[str, Operation] = {}
        self.forgotten: dict[str, None] = {}
        self.floors: dict[str, int] = {}

    def find(self, op_id: str) -> Operation | None:
        """None if it is new."""
        if op := self.held.get(op_id):
            op.touched = time.monotonic()
            return op
        client, _, sequence = op_id.partition("-")
        if op_id in self.forgotten or int(sequence) <= self.floors.get(client, -1):
            raise NotFound(f"the result of operation {op_id} is no longer held")
        return None

    def forget(self, op_id: str) -> None:
        if op := self.held.pop(op_id, None):
            op.holds = None
            if op.end is None:
                op.cancel()
        self.forgotten[op_id] = None
        if len(self.forgotten) > MAX_FORGOTTEN:
            del self.forgotten[oldest := next(iter(self.forgotten))]
            client, _, sequence = oldest.partition("-")
            self.floors[client] = max(int(sequence), self.floors.get(client, -1))

    def trim(self) -> None:
        ended = [op for op in self.held.values() if op.end is not None]
        count, size = len(ended), sum(len(output) for op in ended for output in op.outputs)
        for op in ended:
            if count <= MAX_RESULTS and size <= MAX_RESULT_BYTES:
                return
            if time.monotonic() - op.touched > MIN_RESULT_AGE:
                count, size = count - 1, size - sum(map(len, op.outputs))
                self.forget(op.id)
