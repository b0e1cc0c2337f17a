"""Reward candidate patches by a real project's own tests, each in a sandbox of its own.

The task is to implement `ordinal` in the PyPI project `inflection`. The project, with that function blanked,
is a workspace layer over the `python` image. The patches are fixed stand-ins for a model's samples.
It uses the cluster that is running, or starts one in DSEC_HOME and stops it afterwards.
"""

import argparse
import ast
import contextlib
import difflib
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from candidates import CANDIDATES, Candidate
from rich.console import Console
from rich.progress import track
from rich.table import Table

import dsec

PROJECT, VERSION = "inflection", "0.5.1"
SHA256 = "1a29730d366e996aaacffb2f1f1cb9593dc38e2ddd30c91250c6dde09ea9b417"
MODULE, FUNCTION = "inflection/__init__.py", "ordinal"
LAYER = f"demo-{PROJECT}:{VERSION}"
TESTS = "python -m pytest -q --tb=no --assert=plain -p no:cacheprovider test_inflection.py"
BLANK = "    raise NotImplementedError\n"
MOST_AT_ONCE = 200

console = Console(highlight=False)


class Rollout(NamedTuple):
    candidate: Candidate
    result: dsec.Result

    @property
    def reward(self) -> int:
        return int(self.result.ok)


@contextlib.contextmanager
def step(title: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    console.print(f"{time.perf_counter() - start:6.2f} s  {title}")


@contextlib.contextmanager
def cluster() -> Iterator[dsec.Client]:
    cli = [sys.executable, "-m", "dsec.cli"]
    with contextlib.ExitStack() as stack:
        if "DSEC_URL" not in os.environ and subprocess.run([*cli, "status"], capture_output=True).returncode:
            stack.callback(subprocess.run, [*cli, "down"])
            with step("started a cluster"):
                subprocess.run([*cli, "up", "--detach"], check=True, stdout=subprocess.DEVNULL)
        yield stack.enter_context(dsec.Client())


def fetch(directory: Path) -> Path:
    (directory / "wanted").write_text(f"{PROJECT}=={VERSION} --hash=sha256:{SHA256}\n")
    pip = [sys.executable, "-m", "pip", "download", "-qq", "--no-deps", "--no-binary", PROJECT, "-r", "wanted"]
    subprocess.run(pip, cwd=directory, check=True)
    subprocess.run(["tar", "-xf", f"{PROJECT}-{VERSION}.tar.gz"], cwd=directory, check=True)
    return directory / f"{PROJECT}-{VERSION}"


def with_body(source: str, body: str) -> str:
    """The module, with everything after the function's docstring replaced."""
    function = {node.name: node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)}[FUNCTION]
    lines = source.splitlines(keepends=True)
    return "".join([*lines[: function.body[0].end_lineno], body, *lines[function.end_lineno :]])


def patch(source: str, candidate: Candidate) -> str:
    before, after = (text.splitlines(keepends=True) for text in (source, with_body(source, candidate.body)))
    return "".join(difflib.unified_diff(before, after, f"a/{MODULE}", f"b/{MODULE}"))


def add_workspace(client: dsec.Client) -> str:
    """Returns the module's text as the layer has it."""
    with tempfile.TemporaryDirectory() as directory:
        project = fetch(Path(directory))
        source = with_body((project / MODULE).read_text("utf-8"), BLANK)
        (project / MODULE).write_text(source, "utf-8")
        client.images.add(project, LAYER, at="/repo")
    return source


def choose(count: int) -> list[Candidate]:
    """Every candidate once, then the ordinary ones in turn."""
    ordinary = [candidate for candidate in CANDIDATES if not candidate.hostile]
    return (CANDIDATES + ordinary * count)[:count]


def roll_out(client: dsec.Client, patches: dict[Candidate, str], candidates: list[Candidate]) -> list[Rollout]:
    def attempt(candidate: Candidate, sandbox: dsec.Sandbox) -> Rollout:
        if not (applied := sandbox.run(["git", "apply"], stdin=patches[candidate])).ok:
            return Rollout(candidate, applied)
        return Rollout(candidate, sandbox.run(TESTS, timeout=10))

    with step(f"created {len(candidates)} sandboxes"):
        sandboxes = client.create_many(len(candidates), "python", layers=[LAYER], cwd="/repo", memory="256MiB")
    try:
        # A time limit means little if the tests must share their core, so few run at a time.
        with step("applied a patch and ran the tests in each"), ThreadPoolExecutor((os.cpu_count() or 1) + 1) as pool:
            results = pool.map(attempt, candidates, sandboxes)
            return list(track(results, "Testing", len(candidates), console=console, transient=True))
    finally:
        with step("stopped them"), ThreadPoolExecutor(16) as pool:
            list(pool.map(dsec.Sandbox.stop, sandboxes))


def summary(rollouts: list[Rollout]) -> Table:
    table = Table("Patch", "Runs", "Reward", "Median", "Outcome", box=None)
    for candidate in CANDIDATES:
        if group := [rollout for rollout in rollouts if rollout.candidate is candidate]:
            result = group[0].result
            last_line = result.stdout.strip().rpartition("\n")[2].partition(" in ")[0]
            table.add_row(
                candidate.name,
                str(len(group)),
                f"{statistics.mean(rollout.reward for rollout in group):.2f}",
                f"{statistics.median(rollout.result.duration for rollout in group):.2f} s",
                last_line if result.status == "exited" else result.status,
            )
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=200, help="how many sandboxes in all (default: 200)")
    if (count := parser.parse_args().rollouts) < 1:
        parser.error("--rollouts is at least 1")
    candidates, rollouts = choose(count), []
    with cluster() as client:
        with step("ran the python image"), console.status("The first use builds the python image"):
            client.create("python").stop()
        with step(f"added {PROJECT} {VERSION} from PyPI as a layer, with `{FUNCTION}` blanked"):
            source = add_workspace(client)
        patches = {candidate: patch(source, candidate) for candidate in CANDIDATES}
        for first in range(0, count, MOST_AT_ONCE):
            rollouts += roll_out(client, patches, candidates[first : first + MOST_AT_ONCE])
        console.print("", summary(rollouts), "")
    if wrong := [rollout for rollout in rollouts if rollout.reward != rollout.candidate.right]:
        sys.exit(f"{len(wrong)} rewards are not what the patch deserves, such as {wrong[0].result}")
    console.print(f"All {count} rewards are what the patch deserves.")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        main()
    except (dsec.Error, subprocess.CalledProcessError) as error:
        sys.exit(f"The demo failed: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
