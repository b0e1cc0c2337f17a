"""Function calls: the input and the output of a `Call` operation on a pool.

Both are made of *frames*. A frame is a message and a list of byte strings, its *parts*.

    input    one `Program`      code, arguments, each file, then each run's stdin
    output   `Outcome`s         stdout, stderr, value, then each fetched file

A compiled language's first outcome is the compiler's. Unless that failed, one follows for each run, in order.
"""

import struct
from collections.abc import Sequence
from typing import Annotated, Literal, Self, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from dsec_schemas import wire
from dsec_schemas.fields import MIB, PathText, Size, Text
from dsec_schemas.operations import MAX_OUTPUT, Exit
from dsec_schemas.sandboxes import Seconds

MAX_INPUT = 128 * MIB
"""Code, arguments, files and all stdin together; and again what a compiler leaves in the call's directory."""
MAX_FETCHED = 64 * MIB
MAX_VALUE = 16 * MIB
MAX_FILES, MAX_CASES, MAX_DEPTH = 1000, 100_000, 32

Language = Literal["python", "bash", "c", "cpp", "javascript", "go", "rust", "java"]
ALIASES = {
    "py": "python",
    "python3": "python",
    "sh": "bash",
    "c++": "cpp",
    "golang": "go",
    "js": "javascript",
    "node": "javascript",
    "nodejs": "javascript",
}

M = TypeVar("M", bound=wire.Model)
_NUMBER = struct.Struct("<I")


def _language(name: object) -> object:
    return ALIASES.get(name.lower(), name.lower()) if isinstance(name, str) else name


def _below(path: str) -> str:
    names = [name for name in path.split("/") if name not in ("", ".")]
    if path.startswith("/") or not names or ".." in names:
        raise ValueError("a file's path is relative to the call's directory, and has no '..'")
    if len(names) > MAX_DEPTH or any(len(name.encode()) > 255 for name in names):
        raise ValueError(f"a file's path has at most {MAX_DEPTH} names, of at most 255 bytes each")
    return "/".join(names)


class Program(wire.Message):
    language: Annotated[Language, BeforeValidator(_language)] = "python"
    timeout: Seconds = 10
    """For each run, from when its code starts."""
    compile_timeout: Seconds = 60
    max_output: Size = Field(MAX_OUTPUT, ge=0, le=256 * MIB)
    function: Annotated[Text, Field(min_length=1, max_length=1000)] | None = None
    files: Sequence[Annotated[PathText, AfterValidator(_below)]] = Field((), max_length=MAX_FILES)
    fetch: Sequence[PathText] = Field((), max_length=MAX_FILES)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.function and self.language != "python":
            raise ValueError("function= needs the language python")
        return self


class Outcome(wire.Message):
    exit: Exit | None = None
    problem: wire.Problem | None = None
    """Instead of `exit`, if the platform failed this run."""
    compiler: bool = False
    truncated: bool = False
    completed: bool = False
    files: Sequence[str] = ()


def frame(message: wire.Model, parts: Sequence[bytes | bytearray | memoryview]) -> bytes:
    """The number of pieces, the size of each, and then the pieces: the message and the parts."""
    pieces = [wire.encode(message), *parts]
    return b"".join([struct.pack(f"<{len(pieces) + 1}I", len(pieces), *map(len, pieces)), *pieces])


def take_frame(model: type[M], buffer: bytearray) -> tuple[M, list[bytes]] | None:
    """Remove the first frame from `buffer`, if all of it is there."""
    count = _NUMBER.unpack_from(buffer)[0] if len(buffer) >= _NUMBER.size else 0
    offset = _NUMBER.size * (count + 1)
    if not 0 < count <= MAX_CASES + MAX_FILES + 3 or len(buffer) < offset:
        return None
    sizes = struct.unpack_from(f"<{count}I", buffer, _NUMBER.size)
    if len(buffer) < offset + sum(sizes):
        return None
    pieces = []
    with memoryview(buffer) as view:
        for size in sizes:
            pieces.append(bytes(view[offset : offset + size]))
            offset += size
    del buffer[:offset]
    return wire.decode(model, pieces[0]), pieces[1:]
