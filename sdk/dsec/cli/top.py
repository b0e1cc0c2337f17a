"""`dsec top`."""

import sys
import time

import click

import dsec
from dsec.cli.output import json_option, print_json, print_table
from dsec_schemas.usage import BUSIEST, Top, Usage

INTERVAL, REST = 1.0, 10
"""A look measures every sandbox, so the wait for the next is at least `REST` times as long as it took."""
_COLUMNS = ("SANDBOXES", "CPU", "MEMORY", "DISK", "PIDS", "WAITING: CPU/MEM/IO")


def _size(size: int) -> str:
    return f"{size / 2**30:.1f}G" if size >= 2**30 else f"{size / 2**20:.{int(size < 10 * 2**20)}f}M"


def _cells(now: Usage, before: Usage | None, seconds: float) -> list[object]:
    cpu = f"{max(0, now.cpu_seconds - before.cpu_seconds) / seconds:.0%}" if before else None
    waiting = f"{now.cpu_pressure:.0f}/{now.memory_pressure:.0f}/{now.io_pressure:.0f}%"
    return [now.sandboxes, cpu, _size(now.memory), _size(now.disk), now.pids, waiting]


def _show(now: Top, before: Top, seconds: float, most: int | None) -> None:
    earlier = {name: node.usage for name, node in before.nodes.items()}
    nodes = (
        [
            name,
            *_cells(node.usage, earlier.get(name), seconds),
            _size(node.memory_budget),
            node.room or node.nearest_limit,
        ]
        for name, node in now.nodes.items()
    )
    print_table(("NODE", *_COLUMNS, "BUDGET", "ROOM"), nodes)
    for title, rows, then in (("JOB", now.jobs, before.jobs), ("SANDBOX", now.busiest, before.busiest)):
        click.echo()
        shown = list(rows.items())[:most]
        print_table((title, *_COLUMNS), ([name, *_cells(row, then.get(name), seconds)] for name, row in shown))
        if len(shown) < len(rows):
            click.echo(f"and {len(rows) - len(shown):,} smaller; --once lists them")


@click.command()
@click.option("--job", metavar="NAME", help="Only this job's sandboxes.")
@click.option("--once", is_flag=True, help="Print once, as it does when the output is no terminal.")
@json_option
def top(job: str | None, once: bool, as_json: bool) -> None:
    """Show what nodes, jobs and the largest sandboxes use, live."""
    live = sys.stdout.isatty() and not once
    with dsec.Client() as client:
        before, then = client.top(job=job), time.monotonic()
        if as_json:
            return print_json(before.model_dump())
        wait = INTERVAL
        while True:
            time.sleep(wait)
            asked = time.monotonic()
            sample, now = client.top(job=job), time.monotonic()
            if live:
                click.clear()
            _show(sample, before, now - then, BUSIEST if live else None)
            if not live:
                return None
            before, then, wait = sample, now, max(INTERVAL, REST * (now - asked))
