"""A caller's arguments, checked and turned into the pool that a call needs and the input that it sends."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from dsec.channel import Data, as_bytes
from dsec_schemas import wire
from dsec_schemas.call_values import dump_value
from dsec_schemas.calls import MAX_CASES, MAX_INPUT, Program, frame
from dsec_schemas.errors import InvalidRequest
from dsec_schemas.fields import GIB
from dsec_schemas.sandboxes import Qos, Spec

POOL_IDLE = 60.0


class PoolOptions(TypedDict, total=False):
    """Calls that agree on all of these share warm interpreters."""

    image: str
    layers: Sequence[str] | None
    preload: Sequence[str] | None
    env: Mapping[str, str] | None
    memory: int | str
    cpu: float
    pids: int
    qos: Qos
    node_labels: Mapping[str, str] | None


class CaseOptions(PoolOptions, total=False):
    """See `dsec_schemas.calls.Program` for the defaults."""

    language: str
    timeout: float
    compile_timeout: float
    max_output: int | str
    files: Mapping[str, Data] | None
    fetch: Sequence[str] | None
    function: str | None
    args: Sequence[Any] | None
    kwargs: Mapping[str, Any] | None


class CallOptions(CaseOptions, total=False):
    stdin: Data | None


_POOL_FIELDS = PoolOptions.__optional_keys__


@dataclass(slots=True)
class Request:
    pool: Spec
    program: Program
    runs: int
    data: bytes

    @classmethod
    def of_call(cls, options: Mapping[str, Any]) -> "Request":
        """`options` are those of `call`, with the code."""
        rest = dict(options)
        code, stdin = rest.pop("code", None), rest.pop("stdin", None)
        return cls.of_cases(code, [b"" if stdin is None else stdin], rest)

    @classmethod
    def of_cases(cls, code: Data | None, inputs: Iterable[Data], options: Mapping[str, Any]) -> "Request":
        if code is None:
            raise InvalidRequest("code: a call needs its code")
        if isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Iterable):
            raise InvalidRequest("inputs: pass a list, with the stdin of each case")
        fields = {name: value for name, value in options.items() if value is not None}
        pool = {name: fields.pop(name) for name in _POOL_FIELDS.intersection(fields)}
        spec = wire.build(Spec, **{"image": "python", "memory": GIB} | pool, backend="fncall", idle_timeout=POOL_IDLE)
        arguments = _arguments(fields.get("function"), fields.pop("args", ()), fields.pop("kwargs", {}))
        if not isinstance(files := fields.pop("files", {}), Mapping):
            raise InvalidRequest("files: pass a mapping from each path to its content")
        program = wire.build(Program, files=list(files), **fields)
        parts = [as_bytes(code), memoryview(arguments), *map(as_bytes, files.values())]
        size, runs = sum(map(len, parts)), 0
        for runs, stdin in enumerate(inputs, 1):
            parts.append(as_bytes(stdin))
            size += len(parts[-1])
            if runs > MAX_CASES or size > MAX_INPUT:
                raise InvalidRequest(f"a call has at most {MAX_CASES:,} inputs, and {MAX_INPUT:,} bytes in all")
        return cls(spec, program, runs, frame(program, parts))


def _arguments(function: object, args: object, kwargs: object) -> bytes:
    if not isinstance(args, list | tuple) or not isinstance(kwargs, Mapping):
        raise InvalidRequest("args is a list, and kwargs a mapping")
    if function is None:
        if args or kwargs:
            raise InvalidRequest("args and kwargs need function=")
        return b""
    try:
        return dump_value([list(args), dict(kwargs)])
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"args: {error}") from None
