"""What `dsec events` and `dsec replay` share: times on the command line, and where records come from."""

import contextlib
import re
import time
from collections.abc import Generator
from datetime import date, datetime, time as time_of_day
from pathlib import Path
from typing import Any

import click

import dsec
from dsec import history

_AGO = re.compile(r"-?(\d+(?:\.\d+)?) *(s|m|min|h|d)(?: ago)?", re.IGNORECASE)
_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
TIMES = "A TIME is an age (90s, 10m, 2h, 1d), a local time of today (14:05:30), an ISO date and time, or Unix time."


class Time(click.ParamType[float]):
    name = "time"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        text = str(value).strip()
        if ago := _AGO.fullmatch(text):
            return max(0, time.time() - float(ago[1]) * _SECONDS[ago[2].lower()])
        if re.fullmatch(r"[1-7]\d{9}(\.\d+)?", text):
            return float(text)
        with contextlib.suppress(ValueError, OverflowError):
            if re.match(r"\d\d?:", text):
                clock = time_of_day.fromisoformat(text if text[2:3] == ":" else f"0{text}")
                return datetime.combine(date.today(), clock).timestamp()
            return max(0, datetime.fromisoformat(text.upper()).timestamp())
        raise click.BadParameter(f"{text!r} is not a time. {TIMES}", ctx, param)


file_option = click.option(
    "--file", type=click.Path(dir_okay=False, path_type=Path), help="Read an export, not the cluster."
)


def shown(at: float) -> str:
    return datetime.fromtimestamp(at).isoformat(" ", "milliseconds")


def records(
    file: Path | None, filters: history.Filters, *, after: int = 0, follow: bool = False
) -> Generator[history.Record, None, None]:
    selection = history.Selection(**filters)  # a mistake shows even with no cluster
    if file:
        yield from history.read_file(file, selection, after=after)
    else:
        with dsec.Client() as client:
            yield from client.events(after=after, follow=follow, **filters)
