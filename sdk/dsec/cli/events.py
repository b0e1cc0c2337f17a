"""`dsec events`."""

import json
from datetime import datetime
from typing import Any

import click

import dsec
from dsec.cli.output import printable


def _line(event: dict[str, Any]) -> str:
    ids = event.get("ids") or [event["batch"]]
    details = [
        ids[0] + (f" and {len(ids) - 1} more" if len(ids) > 1 else ""),
        "count" in event and f"{event['count']} x {event['spec']['image']}",
        "ids" in event and event["node"] != "_" and f"on {event['node']}",
        event.get("ending"),
        event.get("reason"),
        event.get("problem", {}).get("message"),
    ]
    text = printable("  ".join(detail for detail in details if detail))
    when = datetime.fromtimestamp(event["at"]).isoformat(" ", "milliseconds")
    return f"{event['sequence']:>7}  {when}  {event['type']:9} {text}"


@click.command()
@click.option("--follow", "-f", is_flag=True, help="Keep printing new events.")
@click.option("--sandbox", metavar="ID", help="Only this sandbox's.")
@click.option("--after", type=click.IntRange(min=0), default=0, metavar="SEQUENCE", help="Only later events.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object on each line.")
def events(follow: bool, sandbox: str | None, after: int, as_json: bool) -> None:
    """Print the project's event log, oldest first."""
    with dsec.Client() as client:
        for event in client.events(after=after, sandbox=sandbox, follow=follow):
            click.echo(json.dumps(event) if as_json else _line(event))
