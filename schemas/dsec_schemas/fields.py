"""Field types that several messages share."""

import os
import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

KIB, MIB, GIB = 2**10, 2**20, 2**30

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,127}")
_SIZE = re.compile(r"\s*(\d{1,20}(?:\.\d+)?)\s*(?:([kmgt])(i?)(b?)|b?)\s*", re.IGNORECASE)


def new_id() -> str:
    return os.urandom(10).hex()


def _name(text: str) -> str:
    if not _NAME.fullmatch(text):
        raise ValueError("a name has 1 to 128 letters, digits, '-' and '_': no dots, spaces or wildcards")
    return text


def _no_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("a NUL character is not allowed here")
    return text


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _variable(text: str) -> str:
    if not text or "=" in text:
        raise ValueError("a variable's name is not empty and has no '='")
    return text


def _absolute(path: str) -> str:
    if not path.startswith("/") or ".." in path.split("/"):
        raise ValueError("a path in the sandbox starts with '/' and holds no '..'")
    return "/" + "/".join(part for part in path.split("/") if part not in ("", "."))


def parse_size(value: Any) -> int:
    """Bytes, from a number or from text. `GB` is decimal; `GiB`, `Gi` and `g` are binary."""
    if isinstance(value, int) and not isinstance(value, bool):
        return value
    match = _SIZE.fullmatch(value) if isinstance(value, str) else None
    if not match:
        raise ValueError("a size is a number of bytes, or text such as '512MiB' or '2GB'")
    number, prefix, binary, unit = match.groups()
    base = 1000 if unit and not binary else 1024
    return int(float(number) * base ** (" kmgt".index(prefix.lower()) if prefix else 0))


Name = Annotated[str, AfterValidator(_name)]
"""Safe as one token of a subject and as one part of a path."""

Text = Annotated[str, BeforeValidator(_path_as_text), AfterValidator(_no_nul)]
"""Safe to hand to a system call."""

PathText = Annotated[Text, Field(min_length=1, max_length=4095)]
AbsolutePath = Annotated[PathText, AfterValidator(_absolute)]
Size = Annotated[int, BeforeValidator(parse_size)]
Environment = dict[Annotated[Text, AfterValidator(_variable)], Text]
