"""Reading the text files that users pass: traces, tasks and exported events."""

import json
from collections.abc import Generator
from pathlib import Path
from typing import Any

from dsec_schemas.errors import InvalidRequest

MAX_LINE = 8 * 2**20


def lines(path: Path | str) -> Generator[tuple[int, str], None, None]:
    """Those that are not blank, with their numbers. The text `-` is standard input."""
    try:
        with open(0 if path == "-" else path, encoding="utf-8-sig", closefd=path != "-") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), ""), 1):
                if len(line) == MAX_LINE:
                    raise InvalidRequest(f"{path}, line {number}: a line has under {MAX_LINE:,} characters")
                if "\0" in line:
                    raise UnicodeError
                if (line := line.strip("\n\ufeff\x1a")).strip():  # files that were joined have a byte order mark each
                    yield number, line
    except UnicodeError:
        raise InvalidRequest(f"{path} is not UTF-8 text: save it as UTF-8, and uncompressed") from None


def json_object(path: Path | str, number: int, line: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(line), dict):
            return value
        cause = "it is another kind of value"
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else str(error)
    raise InvalidRequest(f"{path}, line {number}: each line must be one JSON object ({cause})")
