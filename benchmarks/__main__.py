"""`python -m benchmarks`, as root. The table goes to standard output, and progress to standard error."""

import contextlib
import dataclasses
import importlib
import json
import os
import pkgutil
import signal
import sys
import tempfile
import traceback
from pathlib import Path

import click

from benchmarks import measures
from benchmarks.harness import host, report
from benchmarks.harness.bench import SYSTEMS, Bench
from benchmarks.harness.guard import Overload

MEASURES = [module.name for module in pkgutil.iter_modules(measures.__path__)]
USUAL = (*(name for name in MEASURES if name not in ("density", "soak")), "density")
"""`density` is last: until a reboot, each new memory cgroup pays for the most file systems that the host held."""


def _measure(bench: Bench, names: tuple[str, ...], figures: list[report.Figure]) -> list[str]:
    """Returns the measures that failed. The others go on, since a whole run is long."""
    failed = []
    click.echo("Preparing the image...", err=True)
    bench.prepare()
    for name in names:
        module = importlib.import_module(f"{measures.__name__}.{name}")
        for system in bench.systems:
            try:
                for figure in getattr(module, system, lambda _: ())(bench):
                    figures.append(figure)
                    value = f"{report.number(figure.value)} {figure.unit}"
                    click.echo(f"{figure.measure} | {figure.system}: {value} ({figure.basis})", err=True)
            except Overload:
                raise
            except Exception:
                traceback.print_exc()
                failed.append(f"{name} ({system})")
    return failed


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(MEASURES))
@click.option("--quick", is_flag=True, help="Few samples, and at most 100 sandboxes at once.")
@click.option("--system", "-s", "systems", multiple=True, type=click.Choice(SYSTEMS), help="Only this system.")
@click.option("--count", type=click.IntRange(min=1), help="dsec's cycles in `cycles`, or its sandboxes at once.")
@click.option("--work", type=click.Path(file_okay=False, path_type=Path), help="Keep images and logs here.")
@click.option("--json", "json_path", type=click.Path(dir_okay=False, path_type=Path), help="Also write JSON here.")
def main(
    names: tuple[str, ...],
    quick: bool,
    systems: tuple[str, ...],
    count: int | None,
    work: Path | None,
    json_path: Path | None,
) -> None:
    """Measure dsec beside Docker and bubblewrap: those named, or every measure but `soak`."""
    if os.geteuid():
        raise click.ClickException("benchmarks start a Docker daemon, so they need root: use `make bench`")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    figures: list[report.Figure] = []
    with contextlib.ExitStack() as stack:
        work = work or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="dsec-bench-", dir="/var/tmp")))
        work.mkdir(parents=True, exist_ok=True)
        try:
            if failed := _measure(Bench(work.resolve(), quick, systems or SYSTEMS, count), names or USUAL, figures):
                raise click.ClickException(f"these failed: {', '.join(failed)}")
        except Overload as reason:
            raise click.ClickException(f"stopped by the guard: {reason}") from None
        finally:  # what was measured before a failure is still worth having
            click.echo(f"\n{host.describe()}{'; quick run' if quick else ''}\n\n{report.markdown(figures)}")
            if json_path:
                rows = [dataclasses.asdict(item) | {"advantage": report.advantage(item, figures)} for item in figures]
                record = {"v": 1, "host": host.describe(), "quick": quick, "figures": rows}
                json_path.write_text(json.dumps(record, indent=1))


if __name__ == "__main__":
    main()
