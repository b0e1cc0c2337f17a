"""What all of E2B's messages share."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import TypeVar

from aiohttp import web
from pydantic import ConfigDict, Field
from pydantic.alias_generators import to_camel

from dsec_gateway import bodies
from dsec_schemas import wire

T = TypeVar("T")
M = TypeVar("M", bound=wire.Model)
_LAST_MOMENT = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


class Body(bodies.Body):
    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True)


class Page(Body):
    limit: int = Field(100, ge=1, le=1000)
    next_token: str | None = None

    def of(self, items: Mapping[str, T], *, reverse: bool = False) -> tuple[Sequence[T], dict[str, str]]:
        """One page in the order of the keys, and its headers. The token is a key, so removals skip nothing."""
        after = self.next_token
        keys = sorted((key for key in items if not after or (key < after if reverse else key > after)), reverse=reverse)
        headers = {"X-Next-Token": keys[self.limit - 1]} if len(keys) > self.limit else {}
        return [items[key] for key in keys[: self.limit]], headers


def query(request: web.Request, model: type[M]) -> M:
    """A parameter that is repeated has its values joined by commas."""
    fields = {name: ",".join(request.query.getall(name)) for name in request.query}
    return wire.build(model, **fields)


def moment(seconds: float) -> str:
    return datetime.fromtimestamp(min(max(seconds, 0), _LAST_MOMENT), UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
