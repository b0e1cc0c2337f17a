"""What a sandbox did that its trainer may want to know of."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from dsec_common.service import background
from dsec_nodeagent.keeper.operation import Operation
from dsec_schemas.errors import Error, QuotaExceeded
from dsec_schemas.events import Violated, ViolationKind
from dsec_schemas.operations import Exit
from dsec_schemas.trajectories import describe

MAX_OF_A_KIND, MAX_DETAIL = 50, 500


class Violations:
    def __init__(self, report: Callable[..., Coroutine[Any, Any, None]], redact: Callable[[bytes], bytes]) -> None:
        self._report, self._redact = report, redact
        self.seen: dict[str, set[str]] = {}
        self._reporting: set[asyncio.Task[None]] = set()

    def add(self, kind: ViolationKind, detail: str) -> None:
        """Each is reported once, and only so many of each kind, so that one kind cannot hide another."""
        seen = self.seen.setdefault(kind, set())
        detail = self._redact(detail.encode(errors="replace")).decode()[:MAX_DETAIL]
        if detail not in seen and len(seen) <= MAX_OF_A_KIND:
            seen.add(detail)
            if len(seen) > MAX_OF_A_KIND:
                kind, detail = "more", f"further violations of the kind {kind!r} are not recorded"
            self._reporting.add(task := background(self._report(Violated, kind=kind, detail=detail)))
            task.add_done_callback(self._reporting.discard)

    async def after(self, op: Operation, end: Exit | Error) -> None:
        """Returns once all so far are in the log, so that a caller who has the result can read them."""
        if isinstance(end, Exit) and end.status in ("oom", "timeout", "crashed"):
            self.add("crash" if end.status == "crashed" else "limit", f"{end.status}: {describe(op.action)}")
        elif isinstance(end, QuotaExceeded):
            self.add("limit", str(end))
        for kind, detail in op.violations:
            self.add(kind, detail)
        if self._reporting:
            await asyncio.wait(self._reporting)
