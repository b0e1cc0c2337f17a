"""`dsec events`."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from dsec import history
from dsec.cli.moments import TIMES, Time, file_option, records, shown
from dsec.cli.output import printable
from dsec_schemas.subjects import NO_NODE


def _line(event: history.Record) -> str:
    ids = event.get("ids") or [event["batch"]]
    details = [
        ids[0] + (f" and {len(ids) - 1} more" if len(ids) > 1 else ""),
        "count" in event and f"{event['count']} x {event['spec']['image']}",
        event["node"] != NO_NODE and f"on {event['node']}",
        *(event.get(name) for name in ("ending", "reason", "why", "kind", "detail")),
        event.get("problem", {}).get("message"),
    ]
    if event["type"] == "trimmed":
        details = [f"events up to {event['through']} have expired; each summary stands for those of a request"]
    text = printable("  ".join(detail for detail in details if detail))
    return f"{event['sequence']:>7}  {shown(event['at'])}  {event['type']:9} {text}"


def _export(chosen: Iterable[history.Record], path: Path) -> None:
    """An earlier file stays until the new one is whole."""
    target = path.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}") if target.is_file() or not path.exists() else path
    count = 0
    try:
        with draft.open("w", encoding="utf-8") as file:
            for record in chosen:
                count += 1
                print(json.dumps(record), file=file)
        if draft != path:
            draft.replace(target)
    finally:
        if draft != path:
            draft.unlink(missing_ok=True)
    click.echo(f"Wrote {count:,} events to {path}.", err=True)


@click.command(epilog=TIMES)
@click.option("--follow", "-f", is_flag=True, help="Keep printing new events.")
@click.option("--sandbox", metavar="ID", help="Only this sandbox's.")
@click.option("--job", metavar="NAME", help="Only this job's.")
@click.option("--node", metavar="NAME", help="Only this node's orders and reports.")
@click.option("--type", "types", multiple=True, metavar="TYPE,...", help=f"Only these: {', '.join(history.KINDS)}.")
@click.option("--since", type=Time(), help="Only from this time on.")
@click.option("--until", type=Time(), help="Only up to this time.")
@click.option("--after", type=click.IntRange(min=0), default=0, metavar="SEQUENCE", help="Only later events.")
@file_option
@click.option("--export", type=click.Path(dir_okay=False, path_type=Path), help="Write them here, for `dsec replay`.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object on each line, as in an export.")
def events(follow: bool, after: int, file: Path | None, export: Path | None, as_json: bool, **filters: Any) -> None:
    """Print the project's event log, oldest first. The values of variables and secrets are left out."""
    if follow and file:
        raise click.UsageError("only a cluster's log can be followed, not a --file")
    if follow and export:
        raise click.UsageError("an export ends; to keep writing, use --follow --json >> FILE")
    if export and not export.parent.is_dir():
        raise click.UsageError(f"there is no directory {export.parent}")
    filters["types"] = [name for names in filters["types"] for name in names.split(",")]
    chosen = records(file, history.Filters(**filters), after=after, follow=follow)  # type: ignore[typeddict-item]
    if export:
        _export(chosen, export)
        return
    for event in chosen:
        click.echo(json.dumps(event) if as_json else _line(event))
