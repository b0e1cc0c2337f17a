"""`dsec replay`."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, get_args

import click

from dsec import history, timeline
from dsec.cli.moments import TIMES, Time, file_option, records, shown
from dsec.cli.output import json_option, print_json, print_table, printable
from dsec_schemas.sandboxes import Phase
from dsec_schemas.state import Sandbox

ROWS = 40
PHASES = get_args(Phase)


def _print_timeline(told: timeline.Timeline) -> None:
    click.echo(f"Sandbox {told.sandbox} is {told.state}.\n")
    for title, text in (("Wait:", told.waited), ("Node:", told.placed), ("End:", told.ended)):
        if text:
            click.echo(f"{title:5} {printable(text)}")
    click.echo()
    print_table(
        ["SEQUENCE", "TIME", "STATE", "EVENT"],
        ([moment.sequence, shown(moment.at), moment.state, moment.text] for moment in told.moments),
    )


def _row(sandbox: Sandbox) -> dict[str, Any]:
    spec = sandbox.batch.spec
    return {
        "id": sandbox.id,
        "state": sandbox.phase,
        "node": sandbox.placed_on,
        "image": spec.image,
        "job": spec.job,
        "key": spec.key,
        "ending": sandbox.ending,
        "detail": sandbox.problem and sandbox.problem.message,
        "created_at": sandbox.batch.created_at,
        "started_at": sandbox.started_at,
        "ended_at": sandbox.ended_at,
    }


def _print_counts(rows: list[dict[str, Any]], by: str) -> None:
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for row in rows:
        counts[row[by] or ""][row["state"]] += 1
    largest = sorted(counts.items(), key=lambda item: (item[1]["ended"] - item[1].total(), item[0]))
    click.echo()
    _print_some([by, *PHASES], [[name, *(some[phase] for phase in PHASES)] for name, some in largest])


def _print_some(header: list[str], rows: list[list[Any]]) -> None:
    print_table([name.upper() for name in header], rows[:ROWS])
    if len(rows) > ROWS:
        click.echo(f"... and {len(rows) - ROWS:,} more, which --json gives")


def _print_state(chosen: Iterable[history.Record], node: str | None, ended: bool, as_json: bool) -> None:
    rebuilt = history.Rebuilt()
    for record in chosen:
        rebuilt.apply(record)
    if rebuilt.orphans:
        note = (
            f"{len(rebuilt.orphans):,} sandboxes are left out, since their first events have expired or were filtered"
        )
        click.echo(f"dsec: {note}", err=True)
    rows = [row for row in map(_row, rebuilt.state.sandboxes.values()) if node in (None, row["node"])]
    counts, last = Counter(row["state"] for row in rows), rebuilt.last
    listed = [row for row in rows if ended or row["state"] != "ended"]
    if as_json:
        moment = {"sequence": last["sequence"] if last else 0, "at": last and last["at"], "events": rebuilt.events}
        print_json({"v": 1, **moment, "counts": {phase: counts[phase] for phase in PHASES}, "sandboxes": listed})
    elif not last:
        click.echo("There are no events up to that moment.")
    else:
        summary = ", ".join(f"{counts[phase]:,} {phase}" for phase in PHASES if counts[phase]) or "no sandboxes"
        click.echo(f"After event {last['sequence']}, at {shown(last['at'])}: {summary}.")
        if rows:
            _print_counts(rows, "job")
            _print_counts(rows, "node")
        if listed:
            click.echo()
            columns = ["id", "state", "node", "image", "job", "key", *(["ending", "detail"] if ended else [])]
            _print_some(columns, [[row[name] for name in columns] for row in listed])


def _up_to(sequence: int, chosen: Iterable[history.Record]) -> Iterator[history.Record]:
    for record in chosen:
        if record["type"] == "trimmed" and sequence < record["through"]:
            raise history.expired(record)
        if record["sequence"] > sequence:
            return
        yield record


@click.command(epilog=TIMES)
@click.argument("sandbox", required=False)
@click.option("--at", type=Time(), help="The moment.  [default: the end of the log]")
@click.option("--sequence", type=click.IntRange(min=0), help="The moment just after this event.")
@click.option("--job", metavar="NAME", help="Only this job's sandboxes.")
@click.option("--node", metavar="NAME", help="Only this node's.")
@click.option("--all", "ended", is_flag=True, help="List those that had ended too.")
@file_option
@json_option
def replay(
    sandbox: str | None,
    at: float | None,
    sequence: int | None,
    job: str | None,
    node: str | None,
    ended: bool,
    file: Path | None,
    as_json: bool,
) -> None:
    """Rebuild the state at a moment from the event log. It changes nothing in the cluster.

    With SANDBOX, explain why that one waited, why it went to its node, and why it ended.
    """
    if sandbox and not file and Path(sandbox).is_file():
        file, sandbox = Path(sandbox), None
    with contextlib.closing(records(file, {"sandbox": sandbox, "job": job, "until": at})) as everything:
        chosen = everything if sequence is None else _up_to(sequence, everything)
        if not sandbox:
            _print_state(chosen, node, ended, as_json)
        elif as_json:
            print_json(timeline.tell(chosen, sandbox).model_dump())
        else:
            _print_timeline(timeline.tell(chosen, sandbox))
