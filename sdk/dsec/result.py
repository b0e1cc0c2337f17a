"""What sandboxed code did."""

from dataclasses import dataclass, field
from functools import cached_property

from dsec_schemas.operations import Status


@dataclass(frozen=True)
class Result:
    status: Status
    exit_code: int
    """Never 0 unless the status is "exited". 124 after a timeout; 128 and the number after a signal."""
    stdout_bytes: bytes = field(repr=False)
    stderr_bytes: bytes = field(repr=False)
    truncated: bool
    """The middle of a stream was dropped."""
    duration: float
    queued: float
    """Seconds between reaching the node and starting."""
    fresh_shell: bool = False
    """The shell had ended, so this ran in a new one, without the old one's state."""

    @property
    def ok(self) -> bool:
        return self.status == "exited" and self.exit_code == 0

    @cached_property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @cached_property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")

    def __repr__(self) -> str:
        streams = f"stdout={self.stdout_bytes[:200]!r}, stderr={self.stderr_bytes[-400:]!r}"
        return f"Result(status={self.status!r}, exit_code={self.exit_code}, {streams})"
