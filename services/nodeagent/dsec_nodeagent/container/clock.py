"""A sandbox's own time, which stands still while it does."""

import time


class Clock:
    def __init__(self) -> None:
        self._lost = 0.0
        self._stopped_at: float | None = None

    def now(self) -> float:
        return (self._stopped_at or time.monotonic()) - self._lost

    def until(self, deadline: float) -> float:
        """How long to sleep before looking again whether `deadline` has passed."""
        return max(deadline - self.now(), 0.2 if self._stopped_at else 0)

    def stop(self) -> None:
        self._stopped_at = self._stopped_at or time.monotonic()

    def start(self) -> None:
        if self._stopped_at:
            self._lost += time.monotonic() - self._stopped_at
            self._stopped_at = None
