"""What the node agent and its keepers say to each other."""

from dsec_schemas.wire import Message, Problem


class Held(Message):
    """`held`: a keeper's sandboxes."""

    ids: list[str]


class Launched(Message):
    """The answer to `start`, whose request is an `Assigned` event. The keeper has reported those that started."""

    failed: list[str] = []
    problem: Problem | None = None
