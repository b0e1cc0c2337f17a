"""Commands for the local cluster. The work is done by `python -m dsec_cluster`, as root where it must be."""

import json
import os
import shutil
import subprocess
import sys
from typing import NoReturn

import click

from dsec.cli.output import json_option, print_json, print_table
from dsec_schemas.errors import InvalidRequest
from dsec_schemas.fields import MIB, parse_size
from dsec_schemas.home import home

KEPT_BY_SUDO = ("DSEC_", "AWS_", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "SSL_CERT_")

store_option = click.option("--store", metavar="URL", help="The layer store.  [default: DSEC_HOME/store]")


def _command(action: str, *arguments: str) -> list[str]:
    if sys.platform != "linux":
        raise InvalidRequest("a cluster needs Linux; to use one elsewhere, set DSEC_URL and DSEC_TOKEN")
    return [sys.executable, "-P", "-m", "dsec_cluster", action, f"--home={home()}", *arguments]


def _become(command: list[str], store: str | None = None, *, root_to: str | None = None) -> NoReturn:
    if store:
        os.environ["DSEC_STORE"] = store
    if root_to and os.geteuid():
        if not shutil.which("sudo"):
            raise InvalidRequest(f"root is needed to {root_to}, and sudo is not installed: run this as root")
        click.echo(f"dsec: using sudo, because root is needed to {root_to}. Clients never need root.", err=True)
        kept = ",".join(name for name in os.environ if name.upper().startswith(KEPT_BY_SUDO))
        command = [
            "sudo",
            *([f"--preserve-env={kept}"] if kept else []),
            "--",
            command[0],
            "-B",
            *command[1:],
        ]
    os.execvp(command[0], command)


def _swap_size(_context: click.Context, _option: click.Parameter, text: str | None) -> int | None:
    try:
        size = None if text is None else parse_size(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    if size and size < MIB:
        raise click.BadParameter(f"{size} bytes is too little; give a unit, as in 16GiB")
    return size


@click.command()
@click.option("--detach", "-d", is_flag=True, help="Return once the cluster is ready, and leave it running.")
@click.option("--nodes", type=click.IntRange(1, 64), default=1, show_default=True, help="Nodes on this host.")
@store_option
@click.option(
    "--max-sandboxes",
    type=click.IntRange(min=1),
    help="The most on each node.  [default: what memory and process ids allow]",
)
@click.option("--swap", callback=_swap_size, metavar="SIZE", help="Add a swap file, such as 16GiB, until `down`.")
def up(detach: bool, nodes: int, store: str | None, max_sandboxes: int | None, swap: int | None) -> None:
    """Start a cluster in DSEC_HOME, and restart any service of it that dies."""
    arguments = [f"--nodes={nodes}"]
    if detach:
        arguments.append("--detach")
    if max_sandboxes:
        arguments.append(f"--max-sandboxes={max_sandboxes}")
    if swap:
        arguments.append(f"--swap={swap}")
    _become(_command("up", *arguments), store, root_to="make namespaces, cgroups and mounts")


@click.command()
def down() -> None:
    """Stop the cluster in DSEC_HOME and all its sandboxes. Images and the event log stay."""
    _become(_command("down"), root_to="stop the services and remove their cgroups")


@click.command()
@store_option
def doctor(store: str | None) -> None:
    """Check that this host can run a node, and say how to get what it lacks. With --store, test that too."""
    _become(_command("doctor"), store)


@click.command()
@json_option
def status(as_json: bool) -> None:
    """Show the services of the cluster in DSEC_HOME. Exits with 1 if it is not running."""
    asked = subprocess.run(_command("status"), stdout=subprocess.PIPE)
    if asked.returncode:
        sys.exit(asked.returncode)
    report = json.loads(asked.stdout)
    if as_json:
        print_json(report)
    elif report["running"]:
        click.echo(f"Home:  {report['home']}\nBus:   {report['url']}\nStore: {report['store']}")
        click.echo(f"VMs:   {report['virtualization'] or 'none; see `dsec doctor`'}\n")
        print_table(
            ["SERVICE", "NODE", "PID", "STATE", "RESTARTS"],
            (
                [
                    item["name"],
                    item["node"],
                    item["pid"],
                    "ready" if item["ready"] else "starting",
                    item["restarts"],
                ]
                for item in report["services"]
            ),
        )
    elif report["abandoned"]:
        click.echo(f"The cluster in {report['home']} has lost its supervisor. Run `dsec down` or `dsec up`.")
    else:
        click.echo(f"No cluster is running in {report['home']}. `dsec up` starts one.")
    sys.exit(0 if report["running"] else 1)
