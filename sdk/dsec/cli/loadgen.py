"""`dsec loadgen`."""

import codecs
import contextlib
import csv
import itertools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import click

import dsec
from dsec.blocking import wait
from dsec.cli.options import given, together
from dsec.cli.output import json_option, print_json, print_table, printable
from dsec.cli.progress import Bar
from dsec.loadgen import Load, Report, Simulation, offer, plot, shapes, traces
from dsec_schemas.sandboxes import MAX_BATCH, Backend

REAL_BACKENDS = [name for name in get_args(Backend) if name not in ("fncall", "simulated")]

common_options: Callable[[Any], Any] = together(
    click.option("--simulate", type=int, metavar="NODES", help="Use this many simulated nodes, not the real ones."),
    click.option("--capacity", type=int, help="Sandboxes that a simulated node holds.  [default: 6400]"),
    click.option("--start-time", type=float, metavar="SECONDS", help="What a simulated start takes.  [default: 0]"),
    click.option("--image", default="python", show_default=True, help="The sandboxes' image."),
    click.option("--backend", type=click.Choice(REAL_BACKENDS), help="Of real sandboxes."),
    click.option("--memory", "-m", metavar="SIZE", help="The limit on each one's memory."),
    click.option("--command", metavar="CMD", help="Run this once in each real sandbox."),
    click.option("--job", metavar="NAME", help="Their job.  [default: loadgen- and six digits]"),
    click.option("--timeout", type=float, default=120, show_default=True, help="Seconds that a request may queue."),
    click.option("--dry-run", is_flag=True, help="Print the requests as a trace, and send none."),
    click.option("--plot", "picture", type=click.Path(dir_okay=False, path_type=Path), help="Draw a PNG, SVG or PDF."),
    json_option,
)
rate_options: Callable[[Any], Any] = together(
    click.option("--rate", "-r", type=float, required=True, help="Sandboxes a second."),
    click.option("--duration", "-d", type=float, default=10, show_default=True, help="Seconds."),
)
life_option = click.option("--life", type=float, metavar="SECONDS", help="Stop each after this.  [default: at the end]")


def _print(report: Report) -> None:
    click.echo(report.title.capitalize())
    click.echo(
        f"{report.started:,} of {report.offered:,} started in {report.seconds:.2f} s: {report.rate:,.1f} a second. "
        f"Requests: {report.requests:,}, sent at most {report.lag:.3f} s late.\n"
    )
    steps = {"create": report.create, "command": report.command, "stop": report.stop}
    print_table(
        ["MS", "COUNT", "P50", "P90", "P99", "MAX"],
        (
            [name, f"{some.count:,}", *(f"{time * 1000:,.1f}" for time in (some.p50, some.p90, some.p99, some.max))]
            for name, some in steps.items()
            if some
        ),
    )
    for kind, failures in report.failures.items():
        click.echo(f"\n{failures.count:,} failed, {kind}: {printable(failures.example)}")
    if report.stopped_early:
        click.echo(f"\nStopped early by the guard: {report.stopped_early}")


async def _offer(load: Load, simulation: Simulation | None, options: dict[str, Any]) -> Report:
    async with dsec.AsyncClient() as client:
        with Bar(f"Creating on {'simulated' if simulation else 'real'} nodes", load.sandboxes) as bar:
            return await offer(client, load, simulation=simulation, progress=bar.done, **options)


def _run(
    load: Load, *, simulate: int | None, picture: Path | None, as_json: bool, dry_run: bool, **options: Any
) -> None:
    if dry_run:
        rows = ([round(one.at, 6), one.size, one.life, one.image, one.job] for one in load.arrivals)
        table = csv.writer(codecs.getwriter("utf-8")(sys.stdout.buffer), lineterminator="\n")
        table.writerows(itertools.chain([list(traces.Row.model_fields)], rows))
        return
    node = {name: value for name in ("capacity", "start_time") if (value := options.pop(name)) is not None}
    if simulate is None and node:
        raise click.UsageError("--capacity and --start-time are for simulated nodes: add --simulate")
    if simulate is not None and (options["command"] or options["backend"]):
        raise click.UsageError("simulated nodes run nothing, so --command and --backend do not go with --simulate")
    if picture:
        plot.check(picture)
        if not os.access(picture.parent, os.W_OK):
            raise click.UsageError(f"cannot write the plot in {picture.parent}")
    with contextlib.nullcontext() if simulate is None else Simulation(simulate, **node) as simulation:
        report = wait(_offer(load, simulation, given(options)))
    print_json(report.model_dump()) if as_json else _print(report)
    if picture:
        plot.draw(report, picture)
    sys.exit(0 if report.ok else 1)


@click.group()
def loadgen() -> None:
    """Offer a load at a fixed arrival rate, and report how it was served. Exits with 1 if anything failed.

    A load on real nodes grows in steps, and stops if this host or a node runs short.
    """


@loadgen.command()
@click.argument("count", type=int)
@click.option("--batch", type=int, default=MAX_BATCH, show_default=True, help="Sandboxes in one request.")
@life_option
@common_options
def burst(count: int, batch: int, life: float | None, **options: Any) -> None:
    """Ask for COUNT sandboxes at once."""
    _run(shapes.burst(count, batch=batch, life=life), **options)


@loadgen.command()
@rate_options
@click.option("--batch", type=int, default=1, show_default=True, help="Sandboxes in one request.")
@life_option
@common_options
def steady(rate: float, duration: float, batch: int, life: float | None, **options: Any) -> None:
    """Ask at an even pace."""
    _run(shapes.steady(rate, duration, batch=batch, life=life), **options)


@loadgen.command()
@rate_options
@click.option("--scale", type=float, default=1, show_default=True, help="Multiply the jobs' sizes by this.")
@click.option("--speed", type=float, default=60, show_default=True, help="Divide the sandboxes' lives by this.")
@click.option("--seed", type=int, default=0, show_default=True, help="The same seed gives the same jobs.")
@common_options
def paper(rate: float, duration: float, scale: float, speed: float, seed: int, **options: Any) -> None:
    """Ask in jobs with the sizes and lives that the DSec paper reports."""
    _run(shapes.paper(rate, duration, scale=scale, speed=speed, seed=seed), **options)


@loadgen.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--speed", type=float, default=1, show_default=True, help="Divide times and lives by this.")
@common_options
def trace(file: Path, speed: float, **options: Any) -> None:
    """Ask as FILE records.

    It is an export of `dsec events`, or CSV or JSON lines with `at` (seconds, or an ISO time) and, if wanted,
    `count`, `life` (seconds), `image` and `job`.
    """
    _run(traces.trace(file, speed=speed), **options)
