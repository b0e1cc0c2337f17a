"""The bytes of a message: one line of JSON, then, if there is any, a newline and raw data.

A failed request is answered with `{"error": {"kind": ..., "message": ...}}`.
"""

import codecs
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from dsec_schemas.errors import BY_KIND, Error, InfrastructureError, InvalidRequest

MAX_MESSAGE = 1024 * 1024 - 1024
"""NATS carries 1 MiB, headers included."""

CHUNK = 960 * 1024
"""The most raw data in one message, which leaves room for its JSON."""


class Model(BaseModel):
    """A part of a message. An unknown field is an error, so a misspelt limit is never ignored."""

    model_config = ConfigDict(extra="forbid", defer_build=True, allow_inf_nan=False)


class Message(Model):
    """A whole message, with its format version."""

    v: Literal[1] = 1


class Empty(Message):
    """A request without arguments, or a reply that only says "done"."""


class Problem(Model):
    """An error on its way to the caller."""

    kind: str
    message: str

    @classmethod
    def of(cls, error: Error) -> "Problem":
        return cls(kind=type(error).__name__, message=str(error)[:4000])

    def exception(self) -> Error:
        return BY_KIND.get(self.kind, InfrastructureError)(self.message)


class Failure(Model):
    error: Problem


M = TypeVar("M", bound=Model)


def _explain(error: ValidationError) -> InvalidRequest:
    causes, items = [], error.errors(include_url=False)
    for item in items:
        if item["loc"] == ("v",):  # a newer format's unknown fields would hide this
            found = f"v: it has format {item['input']!r:.20}, and this dsec reads format 1"
            return InvalidRequest(f"{found}; use the same version of dsec on both sides")
    for item in items[:3]:
        where = ".".join(str(part)[:40] for part in item["loc"]) or "the message"
        private = not item["loc"] or {"env", "secrets"}.intersection(item["loc"])  # an error may be logged
        given = "" if private or item["type"] == "missing" else f" (got {repr(item['input'])[:60]})"
        causes.append(f"{where}: {item['msg'].removeprefix('Value error, ')}{given}")
    return InvalidRequest("; ".join(causes))


def build(model: type[M], /, **fields: Any) -> M:
    """Make a message from a caller's arguments, or raise `InvalidRequest` naming the bad one."""
    try:
        return model(**fields)
    except ValidationError as error:
        raise _explain(error) from None


def encode(message: Model, data: bytes | memoryview = b"", *, sparse: bool = False) -> bytes:
    """A `sparse` message leaves out the fields that were not set."""
    try:
        head = message.__pydantic_serializer__.to_json(message, exclude_none=True, exclude_unset=sparse)
    except ValueError as error:
        raise InvalidRequest(f"the request holds text that is not valid Unicode: {error}") from None
    if len(head) + len(data) > MAX_MESSAGE:
        raise InvalidRequest(f"the message has {len(head) + len(data):,} bytes; the limit is {MAX_MESSAGE:,}")
    return b"".join((head, b"\n", data)) if data else head


def decode(model: type[M], payload: bytes) -> M:
    """Read a message that is JSON alone, in any layout."""
    try:
        return model.model_validate_json(payload or b"{}")
    except ValidationError as error:
        if payload.startswith(codecs.BOM_UTF8):
            raise InvalidRequest("the message starts with a byte order mark, which JSON does not allow") from None
        raise _explain(error) from None


def decode_with_data(model: type[M], payload: bytes) -> tuple[M, bytes]:
    head, _, data = payload.partition(b"\n")
    return decode(model, head), data


def encode_error(error: Error) -> bytes:
    return encode(Failure(error=Problem.of(error)))


def decode_reply(model: type[M], payload: bytes) -> tuple[M, bytes]:
    """Read a reply and its raw data, or raise the error that it carries."""
    if payload.startswith(b'{"error":'):
        raise decode(Failure, payload).error.exception()
    try:
        return decode_with_data(model, payload)
    except InvalidRequest as error:
        raise InfrastructureError(f"cannot read the reply; do client and cluster versions match? {error}") from None
