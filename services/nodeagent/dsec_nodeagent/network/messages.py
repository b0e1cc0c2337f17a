"""What a keeper and its router say to each other."""

from dsec_schemas.wire import Model, Problem

MAX_MESSAGE = 200_000


class Order(Model):
    """Give a sandbox these rules, or with None forget it. The first comes with the descriptors of `devices.make`."""

    sandbox: str
    rules: list[str] | None = None


class Notice(Model):
    """The answer to an order, unless it tells of something `refused`."""

    sandbox: str
    refused: str | None = None
    env: dict[str, str] = {}
    problem: Problem | None = None
