"""bubblewrap: namespaces for one command, with no writable layer, limits, service or later command."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

from benchmarks.systems import COMMAND, expect


@dataclass
class Bubblewrap:
    root: Path
    name = "bubblewrap"

    def cycle(self) -> None:
        mounts = ["--ro-bind", str(self.root), "/", "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
        expect(subprocess.check_output(["bwrap", "--unshare-all", "--clearenv", *mounts, "/bin/bash", "-c", COMMAND]))
