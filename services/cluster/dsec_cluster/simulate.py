"""`python -m dsec_cluster.simulate HOME ARGUMENTS`: become simulated nodes of the cluster that runs in a home."""

import os
import sys
from pathlib import Path

from dsec_cluster import ClusterError, programs
from dsec_cluster.state import State, supervisor_pid


def main(home: Path, arguments: list[str]) -> None:
    state = State.load(home)
    if not state or supervisor_pid(home) is None:
        raise ClusterError(f"simulated nodes join the cluster in DSEC_HOME, and none is running in {home}")
    granted = {programs.LOGIN: programs.login_file(state).read_text()}
    command = [*programs.python("dsec_nodeagent.simulated"), *arguments]
    os.execve(command[0], command, programs.environment(state, None) | granted)


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]).resolve(), sys.argv[2:])
    except PermissionError:
        sys.exit("simulated nodes need the services' credential, which only root can read: use sudo")
    except (ClusterError, OSError) as problem:
        sys.exit(str(problem))
