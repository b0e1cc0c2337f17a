"""A recorded load: a table of requests, as CSV or JSON lines, or an export of `dsec events`."""

import contextlib
import csv
import itertools
import re
import statistics
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from dsec import history, text_files
from dsec.loadgen.shapes import MAX_SANDBOXES, Arrival, Load, require
from dsec_schemas import wire
from dsec_schemas.errors import InvalidRequest
from dsec_schemas.fields import Name
from dsec_schemas.images import Reference
from dsec_schemas.sandboxes import LONGEST, MAX_BATCH

COLUMNS = "at, count, life, image and job"


def _moment(value: Any) -> Any:
    if isinstance(value, str) and re.match(r"\d{4}-\d\d-\d\d", value):
        moment = datetime.fromisoformat(value)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return value


class Row(wire.Model):
    at: Annotated[float, BeforeValidator(_moment)]
    """Seconds from any origin, or an ISO date and time."""
    count: int = Field(1, ge=1, le=MAX_BATCH)
    life: float | None = Field(None, ge=0, le=LONGEST)
    image: Reference | None = Field(None, coerce_numbers_to_str=True)
    job: Name | None = Field(None, coerce_numbers_to_str=True)


Lines = Iterator[tuple[int, str]]
Cells = Iterator[tuple[int, list[tuple[str, Any]]]]


def _csv_cells(path: Path, lines: Lines) -> Cells:
    header: list[str] = []
    delimiter = ","
    for number, line in lines:
        if not header:
            delimiter = max(",;\t", key=line.count)
        try:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=True))
        except csv.Error as error:
            raise InvalidRequest(f"{path}, line {number}: {error}") from None
        if line.startswith(("# ",) if header else ("#", "sep=")) or not "".join(cells).strip():  # "#N/A" is a value
            continue
        if header:
            yield number, list(itertools.zip_longest(header, cells, fillvalue=""))
        elif "at" not in (header := [cell.strip().lower() for cell in cells]):
            raise InvalidRequest(f"{path}, line {number}: a header must come first, with `at`; columns are {COLUMNS}")


def _rows(path: Path, cells: Cells) -> Iterator[Row]:
    for number, pairs in cells:
        trimmed = [(name.strip().lower(), cell.strip() if isinstance(cell, str) else cell) for name, cell in pairs]
        filled = [(name, cell) for name, cell in trimmed if cell not in ("", None)]
        try:
            if unknown := [name for name, _ in filled if name not in Row.model_fields]:
                what = f"a column {unknown[0][:40]!r}" if unknown[0] else "a value under no column's name"
                raise InvalidRequest(f"it has {what}; the columns are {COLUMNS}")
            if len(fields := dict(filled)) < len(filled):
                raise InvalidRequest("two columns have the same name")
            yield wire.build(Row, **fields)
        except InvalidRequest as error:
            raise InvalidRequest(f"{path}, line {number}: {error}") from None


def _exported(path: Path) -> Iterator[Row]:
    """Each admitted request. Its sandboxes all get the median life of those that had ended."""
    rebuilt = history.Rebuilt()
    for record in history.read_file(path, history.Selection()):
        if record["type"] != "summary":  # it arrived before the export begins
            rebuilt.apply(record)
    for batch in rebuilt.state.batches.values():
        if batch.spec.backend != "fncall":
            lives = [one.ended_at - one.started_at for one in batch.sandboxes if one.started_at and one.ended_at]
            life = min(max(0, statistics.median(lives)), LONGEST) if lives else None
            yield Row(at=batch.created_at, count=len(batch.sandboxes), life=life, job=batch.spec.job)


def _read(path: Path) -> Iterator[Row]:
    with contextlib.closing(text_files.lines(path)) as rest:
        if not (first := next(rest, None)):
            return
        lines = itertools.chain([first], rest)
        if not first[1].lstrip().startswith(("{", "[")):
            yield from _rows(path, _csv_cells(path, lines))
        elif "sequence" in text_files.json_object(path, *first):
            yield from _exported(path)
        else:
            yield from _rows(path, ((n, list(text_files.json_object(path, n, line).items())) for n, line in lines))


def trace(path: Path, *, speed: float = 1) -> Load:
    """The first request arrives at once. Times and lives are divided by `speed`."""
    require("the speed", speed, 0.001, 1_000_000)
    arrivals, total = [], 0
    for row in _read(path):
        if (total := total + row.count) > MAX_SANDBOXES:
            raise InvalidRequest(f"{path} asks for more than {MAX_SANDBOXES:,} sandboxes")
        arrivals.append(Arrival(row.at, row.count, row.life and row.life / speed, image=row.image, job=row.job))
    if not arrivals:
        raise InvalidRequest(f"{path} has no requests")
    arrivals.sort(key=lambda arrival: arrival.at)
    first = arrivals[0].at
    if (arrivals[-1].at - first) / speed > LONGEST:
        raise InvalidRequest(f"{path} would take more than {LONGEST // 86400} days; is `at` in seconds?")
    return Load("trace", [arrival._replace(at=(arrival.at - first) / speed) for arrival in arrivals])
