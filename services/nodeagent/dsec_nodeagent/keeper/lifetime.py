"""A fixed time that a sandbox may run for, busy or idle."""

import time
from dataclasses import dataclass, field

from dsec_nodeagent.keeper.pausing import Pausing


@dataclass(frozen=True, slots=True)
class Lifetime:
    seconds: float
    pauses: bool
    """At its end the sandbox is paused, not stopped."""
    began: float = field(default_factory=time.monotonic)

    def left(self, pausing: Pausing) -> float:
        """It starts afresh when the sandbox resumes."""
        if pausing.since is not None:
            return self.seconds
        return max(self.began, pausing.resumed) + self.seconds - time.monotonic()
