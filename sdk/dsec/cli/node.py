"""`dsec node`."""

import time
from typing import Any

import click

import dsec
from dsec.cli import cluster
from dsec.cli.output import json_option, print_json, print_table, printable
from dsec_schemas.nodes import Draining

REPORT_GAP = 2.0


@click.group()
def node() -> None:
    """Add hosts to a cluster, list its nodes, and empty one."""


@node.command()
@click.option("--control", is_flag=True, help="For `dsec up --peers` on another control host. It holds every key.")
def credential(control: bool) -> None:
    """Print the credential that `dsec node join` takes. Run it where `dsec up` runs, and keep it secret."""
    cluster.become(cluster.command("credential", *(["--control"] if control else [])))


@node.command()
@click.argument("url")
@click.argument("credential", callback=cluster.read_credential)
@cluster.host_options
@click.option("--nodes", type=click.IntRange(1, 64), default=1, show_default=True, help="Nodes on this host.")
@click.option("--store", metavar="URL", help="The layer store, if this host reaches it by another path or address.")
def join(url: str, credential: str, detach: bool, store: str | None, **options: Any) -> None:
    """Run this host as a node of the cluster at URL, until `dsec down`.

    CREDENTIAL is what `dsec node credential` prints, a file that holds it, or - for standard input.
    """
    cluster.start(detach, store, credential, {**options, "join": url, "servers": 0, "replicas": 0})


@node.command()
@json_option
def ls(as_json: bool) -> None:
    """List the nodes."""
    with dsec.Client() as client:
        nodes = client.nodes.list()
    if as_json:
        return print_json([item.model_dump() for item in nodes])
    rows = (
        [
            item.name,
            item.state,
            item.sandboxes,
            item.room or item.nearest_limit,
            ",".join(item.backends),
            ",".join(f"{name}={value}" for name, value in item.labels.items()),
        ]
        for item in nodes
    )
    return print_table(("NODE", "STATE", "SANDBOXES", "ROOM", "BACKENDS", "LABELS"), rows)


def _describe(name: str, state: Draining) -> str:
    lines = [f"Node {name} takes no new work, and holds {state.sandboxes:,} sandbox{'es' * (state.sandboxes != 1)}."]
    for holdup in state.waiting_for:
        named = ", ".join(holdup.sandboxes + ["..."] * (holdup.count > len(holdup.sandboxes)))
        lines.append(f"{holdup.count:>6,}  {printable(holdup.reason)} ({named})")
    return "\n".join(lines)


@node.command()
@click.argument("name", metavar="NODE")
@click.option(
    "--drop-processes", is_flag=True, help="Move containers too. They keep their files and lose their processes."
)
@click.option("--timeout", type=click.FloatRange(0), metavar="SECONDS", help="Wait no longer, and exit with 1.")
def drain(name: str, drop_processes: bool, timeout: float | None) -> None:
    """Give NODE no new work, move its VMs to other nodes, and wait for the rest to end.

    The drain goes on if this command is interrupted, and lasts until `dsec node undrain`.
    """
    shown, due = "", time.monotonic() + REPORT_GAP / 2

    def show(state: Draining) -> None:
        nonlocal shown, due
        if time.monotonic() > due and (text := _describe(name, state)) != shown:
            shown, due = text, time.monotonic() + REPORT_GAP
            click.echo(text, err=True)

    with dsec.Client() as client:
        state = client.nodes.drain(name, drop_processes=drop_processes, timeout=timeout, progress=show)
    click.echo(_describe(name, state))
    if state.sandboxes:
        raise click.exceptions.Exit(1)


@node.command()
@click.argument("name", metavar="NODE")
def undrain(name: str) -> None:
    """Let NODE take work again."""
    with dsec.Client() as client:
        client.nodes.undrain(name)
