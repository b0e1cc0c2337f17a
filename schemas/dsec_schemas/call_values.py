"""Arguments and return values of function calls: plain data, as JSON that keeps Python's types apart.

An array is a list, and an object is `{"<type>": <content>}`. Loading builds nothing but the built-in types.
An image's interpreter runs this file too, so it needs only Python 3.7 and its library.
"""

from __future__ import annotations

import binascii
import collections
import json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

MAX_NESTING, MAX_SAME_HASH = 100, 256


def _tagged(value: Any, depth: int) -> Any:
    if value is None or isinstance(value, (str, float, bool)):
        return value
    if isinstance(value, int):  # decimal digits take quadratic time, and Python limits their number
        return value if int.bit_length(value) < 64 else {"int": hex(value)}
    if depth > MAX_NESTING:
        raise ValueError(f"the value nests more than {MAX_NESTING} deep, or holds itself")
    if isinstance(value, list):
        return [_tagged(item, depth + 1) for item in value]
    if isinstance(value, dict):
        return {"dict": [_tagged(item, depth + 1) for pair in value.items() for item in pair]}
    for kind in (tuple, set, frozenset):
        if isinstance(value, kind):
            return {kind.__name__: [_tagged(item, depth + 1) for item in value]}
    if isinstance(value, (bytes, bytearray)):
        return {"bytes": binascii.b2a_base64(value).decode()}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return _tagged(value.tolist(), depth + 1)
    raise TypeError(f"a value of type {type(value).__name__} is not plain data")


def dump_value(value: object) -> bytes:
    """Raises `TypeError` or `ValueError`. An instance of a subclass becomes one of its built-in base."""
    return json.dumps(_tagged(value, 0)).encode()


def _keys(items: list[Any]) -> list[Any]:
    """Numbers can be chosen to share a hash, and a set of those takes quadratic time to build."""
    if len(items) > MAX_SAME_HASH and max(collections.Counter(map(hash, items)).values()) > MAX_SAME_HASH:
        raise ValueError("too many keys have the same hash")
    return items


_BUILDERS: dict[str, Callable[[Any], object]] = {
    "int": lambda text: int(text, 16),
    "dict": lambda items: dict(zip(_keys(items[::2]), items[1::2])),  # noqa: B905 - `strict` needs Python 3.10
    "tuple": tuple,
    "set": lambda items: set(_keys(items)),
    "frozenset": lambda items: frozenset(_keys(items)),
    "bytes": binascii.a2b_base64,
    "complex": lambda parts: complex(*parts),
}


def _built(tagged: dict[str, Any]) -> object:
    ((kind, content),) = tagged.items()
    return _BUILDERS[kind](content)


_decoder = json.JSONDecoder(object_hook=_built)


def load_value(data: bytes) -> Any:
    """Safe for any bytes. Raises `ValueError` unless they hold a value."""
    try:
        return _decoder.decode(data.decode())
    except (TypeError, LookupError, OverflowError, RecursionError) as error:
        raise ValueError(f"not a value: {error}") from None
