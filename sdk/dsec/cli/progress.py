"""Progress bars, on standard error, for work that turns out to be long."""

import contextlib
import sys
import time
from typing import TYPE_CHECKING, Self

from dsec.cli.output import printable

if TYPE_CHECKING:
    from rich.progress import Progress

DELAY = 0.3
"""Quicker work shows nothing, and never pays for importing rich."""


class Bar:
    def __init__(self, title: str, total: int | None = None, *, of_bytes: bool = False) -> None:
        self._title, self._total, self._of_bytes = title, total, of_bytes
        self._done = 0
        self._after = time.monotonic() + DELAY
        self._shown: Progress | None = None
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._after = float("inf")
        self._stack.close()

    def done(self, amount: int, title: str | None = None) -> None:
        self._done, self._title = amount, title or self._title
        self._update(self._title)

    def waiting_for(self, what: str) -> None:
        self._update(f"Waiting for {printable(what)}")

    def _update(self, text: str) -> None:
        if not self._shown and time.monotonic() > self._after and sys.stderr.isatty():
            from rich import progress
            from rich.console import Console

            columns = [progress.TextColumn("{task.description}", markup=False), progress.BarColumn()]
            if self._of_bytes:
                columns += [progress.DownloadColumn(), progress.TransferSpeedColumn()]
            elif self._total:
                columns.append(progress.MofNCompleteColumn())
            columns.append(progress.TimeElapsedColumn())
            shown = progress.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
            shown.add_task(self._title, total=self._total)
            self._shown = self._stack.enter_context(shown)
        if self._shown:
            self._shown.update(self._shown.task_ids[0], completed=self._done, description=text)
