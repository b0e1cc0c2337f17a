"""Simulated nodes, as a child process beside the cluster in `DSEC_HOME`."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Self

from dsec.loadgen.shapes import require
from dsec_schemas import home as homes
from dsec_schemas.errors import InfrastructureError

MAX_NODES = 2000


class Simulation:
    """The nodes are in the cluster from the start of a `with` block. At its end they stop all that they hold."""

    def __init__(self, nodes: int, *, capacity: int = 6400, start_time: float = 0, home: Path | None = None) -> None:
        require("the number of simulated nodes", nodes, 1, MAX_NODES)
        require("a simulated node's capacity", capacity, 1, 1_000_000)
        require("the start time", start_time, 0, 600)
        self.nodes = nodes
        self._command = [sys.executable, "-P", "-m", "dsec_cluster.simulate", str(home or homes.home())]
        self._command += [f"--nodes={nodes}", f"--capacity={capacity}", f"--start-time={start_time}"]

    def __enter__(self) -> Self:
        reader, writer = os.pipe()
        with open(reader, "rb", buffering=0) as ready, tempfile.TemporaryFile("a+") as log:
            with open(writer, "wb"):
                self.process = subprocess.Popen(
                    self._command,
                    env=os.environ | {"DSEC_READY_FD": str(writer)},
                    stdin=subprocess.PIPE,  # it ends when this closes, so also if we are killed
                    stderr=log,
                    pass_fds=[writer],
                    start_new_session=True,
                )
            if not ready.read(1):
                self.__exit__()
                log.seek(0)
                cause = log.read().strip().rpartition("\n")[2]
                raise InfrastructureError(f"the simulated nodes did not start: {cause}")
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.process.communicate(timeout=120)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
