"""`dsec node`."""

from typing import Any

import click

from dsec.cli import cluster


@click.group()
def node() -> None:
    """Add hosts to a cluster."""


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
