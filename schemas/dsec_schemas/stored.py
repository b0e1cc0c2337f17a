"""Reading stored records. Each says its format version in `v`; docs/formats.md lists them."""

import functools
import json
from typing import Annotated, Any, Generic, TypeVar

from pydantic import Field, TypeAdapter, ValidationError

from dsec_schemas.errors import InfrastructureError

T = TypeVar("T")


def other_format(what: str, found: object, known: int = 1) -> InfrastructureError:
    return InfrastructureError(
        f"{what} has format {found!r:.20}, and this dsec reads format {known}; use the dsec that wrote it, or a newer"
    )


def check_format(what: str, payload: bytes) -> None:
    """Raises if it is JSON of another version, which explains all else that is wrong with it."""
    try:
        version = json.loads(payload)["v"]
    except (ValueError, LookupError, TypeError, RecursionError):
        return
    if version != 1:
        raise other_format(what, version) from None


class Reader(Generic[T]):
    """For a model, or a union of models that `tag` tells apart.

    A damaged record raises `ValueError`. One of another format raises `InfrastructureError`, and must not be skipped.
    """

    def __init__(self, what: str, kind: Any, tag: str | None = None) -> None:
        self._what, self._kind, self._tag = what, kind, tag

    @functools.cached_property
    def _adapter(self) -> TypeAdapter[T]:
        kind: Any = Annotated[self._kind, Field(discriminator=self._tag)] if self._tag else self._kind
        return TypeAdapter(kind)

    def __call__(self, payload: bytes) -> T:
        try:
            return self._adapter.validate_json(payload)
        except ValidationError:
            check_format(self._what, payload)
            raise
