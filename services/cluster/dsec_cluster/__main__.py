"""`python -m dsec_cluster`: the other end of `dsec up`, `down`, `status` and `doctor`."""

import argparse
import contextlib
import dataclasses
import json
import os
import stat
import sys
from pathlib import Path
from typing import Any

from dsec_cluster import ClusterError, control, doctor
from dsec_cluster.state import Options, State, supervisor_pid
from dsec_common import virtualization


def status(home: Path) -> dict[str, Any]:
    state, pid = State.load(home), supervisor_pid(home)
    if not state or pid is None:
        abandoned = bool(state and state.cgroups)
        return {"running": False, "abandoned": abandoned, "home": str(home), "services": []}
    return {
        "running": True,
        "abandoned": False,
        "home": str(home),
        "url": state.url,
        "store": state.store,
        "http_url": state.http_url,
        "ca": state.ca,
        "stream_replicas": state.stream_replicas,
        "swap": state.options.swap,
        "virtualization": virtualization.accelerator(),
        "nodes": state.nodes,
        "supervisor": pid,
        "cgroups": state.cgroups,
        "services": [dataclasses.asdict(service) for service in state.services],
    }


def print_secret(text: str) -> None:
    """A shell makes the file of `>credential` readable by everyone."""
    with contextlib.suppress(OSError):  # it is another user's, or its file system has no modes
        if stat.S_ISREG(mode := os.fstat(1).st_mode):
            os.fchmod(1, mode & stat.S_IRWXU)
    print(text)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m dsec_cluster")
    parser.add_argument("action", choices=["up", "down", "status", "doctor", "credential"])
    parser.add_argument("--home", type=Path, required=True)
    parser.add_argument("--detach", action="store_true")
    parser.add_argument("--control", action="store_true")
    parser.add_argument("--options", type=json.loads, default={})
    arguments = parser.parse_args()
    home = arguments.home.resolve()
    store = os.environ.get("DSEC_STORE") or None  # not an argument, because a URL may hold a secret
    if store and "://" not in store:
        store = os.path.abspath(os.path.expanduser(store))
    match arguments.action:
        case "up":
            options = Options(store=store, **arguments.options)
            control.up(home, options, arguments.detach, os.environ.get("DSEC_CREDENTIAL"))
        case "credential":
            from dsec_cluster import joining

            print_secret(str(joining.issue(home, arguments.control)))
        case "down":
            print(f"The cluster in {home} has stopped." if control.down(home) else f"No cluster is running in {home}.")
        case "status":
            print(json.dumps(status(home)))
        case "doctor":
            return 0 if doctor.report(store) else 1
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (ClusterError, OSError) as problem:
        sys.exit(f"dsec: {problem}")
    except KeyboardInterrupt:
        sys.exit(130)
