"""Writing down what sandboxes wait for, so that `dsec replay` can say it later."""

import asyncio
import time

from dsec_lifecycle.journal import Journal
from dsec_lifecycle.scheduler import Scheduler
from dsec_schemas import events
from dsec_schemas.sandboxes import TURN

TICK = 0.25
PER_TICK = 200


async def note_waits(journal: Journal, scheduler: Scheduler) -> None:
    """A batch is looked at less often as it ages, so even a reason that keeps changing fills no log."""
    noted: dict[str, tuple[float, str]] = {}
    while True:
        await asyncio.sleep(TICK)
        now, budget = time.time(), PER_TICK
        noted = {key: note for key, note in noted.items() if key in scheduler.waiting}
        for key, waiting in scheduler.waiting.items():
            batch = waiting.batch
            due, before = noted.get(key, (batch.created_at + TICK, TURN))
            if now < due or (last := batch.sandboxes[-1]).phase != "queued":
                continue
            if (reason := scheduler.reason(last) or TURN) != before:
                journal.write(events.Waiting(project=batch.project, batch=key, reason=reason))
            noted[key] = now + (now - batch.created_at) / 8, reason
            if not (budget := budget - 1):
                break
