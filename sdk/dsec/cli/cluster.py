"""Commands for the local cluster. The work is done by `python -m dsec_cluster`, as root where it must be."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import click
from pydantic import TypeAdapter, ValidationError

from dsec.cli.options import F, together
from dsec.cli.output import json_option, print_json, print_table
from dsec_schemas.errors import InvalidRequest
from dsec_schemas.fields import KIB, MIB, Name, parse_size
from dsec_schemas.home import home
from dsec_schemas.nodes import OVERFLOW

KEPT_BY_SUDO = ("DSEC_", "AWS_", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "SSL_CERT_")

store_option = click.option("--store", metavar="URL", help="The layer store.  [default: DSEC_HOME/store]")


def command(action: str, *arguments: str) -> list[str]:
    if sys.platform != "linux":
        raise InvalidRequest("a cluster needs Linux; to use one elsewhere, set DSEC_URL and DSEC_TOKEN")
    return [sys.executable, "-P", "-m", "dsec_cluster", action, f"--home={home()}", *arguments]


def become(line: list[str], store: str | None = None, *, root_to: str | None = None) -> NoReturn:
    if store:
        os.environ["DSEC_STORE"] = store
    if root_to and os.geteuid():
        if not shutil.which("sudo"):
            raise InvalidRequest(f"root is needed to {root_to}, and sudo is not installed: run this as root")
        click.echo(f"dsec: using sudo, because root is needed to {root_to}. Clients never need root.", err=True)
        kept = ",".join(name for name in os.environ if name.upper().startswith(KEPT_BY_SUDO))
        line = [
            "sudo",
            *([f"--preserve-env={kept}"] if kept else []),
            "--",
            line[0],
            "-B",
            *line[1:],
        ]
    os.execvp(line[0], line)


def _swap_size(_context: click.Context, _option: click.Parameter, text: str | None) -> int | None:
    try:
        size = None if text is None else parse_size(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    if size and size < MIB:
        raise click.BadParameter(f"{size} bytes is too little; give a unit, as in 16GiB")
    return size


def _name(_context: click.Context, _option: click.Parameter, text: str | None) -> str | None:
    try:
        return text if text is None else TypeAdapter(Name).validate_python(text)
    except ValidationError:
        raise click.BadParameter(f"{text!r} is not a name: use letters, digits, '-' and '_'") from None


def _labels(context: click.Context, option: click.Parameter, items: tuple[str, ...]) -> dict[str | None, str | None]:
    pairs = (item.split("=", 1) if "=" in item else (item, "true") for item in items)
    labels = {_name(context, option, name): _name(context, option, value) for name, value in pairs}
    if str(labels.get(OVERFLOW, "")).lower() in ("false", "no", "off", "0"):
        raise click.BadParameter(f"any node with the label {OVERFLOW} is an overflow node; leave it out for another")
    return labels


def read_credential(_context: click.Context, _option: click.Parameter, text: str | None) -> str | None:
    """The credential itself, the name of a file that holds it, or - for standard input."""
    if text is None or text.lstrip().startswith("dsec1."):
        return text
    try:
        with click.open_file(text, "rb") as file:
            data: bytes = file.read(64 * KIB)
    except OSError as error:
        raise click.BadParameter(f"it is no credential, and as a file's name: {error.strerror}") from None
    return data.decode(json.detect_encoding(data), errors="replace").replace("\0", "") or " "


def host_options(function: F) -> F:
    """What `up` and `node join` share."""
    return together(
        click.option("--detach", "-d", is_flag=True, help="Return once it is ready, and leave it running."),
        click.option(
            "--name", callback=_name, help="The node's name.  [default: n0; the host's, if there are several]"
        ),
        click.option(
            "--label",
            "labels",
            multiple=True,
            callback=_labels,
            metavar="NAME[=VALUE]",
            help="A label for this host's nodes, which a create can ask for.",
        ),
        click.option(
            "--max-sandboxes",
            type=click.IntRange(min=1),
            help="The most on each node.  [default: what memory and process ids allow]",
        ),
        click.option(
            "--swap", callback=_swap_size, metavar="SIZE", help="Add a swap file, such as 16GiB, until `down`."
        ),
        click.option(
            "--metrics",
            metavar="HOST[:PORT]",
            help="Serve metrics and health here, a port for each service from PORT up.  [default: 127.0.0.1]",
        ),
    )(function)


def start(detach: bool, store: str | None, credential: str | None, options: dict[str, Any]) -> NoReturn:
    if credential:
        os.environ["DSEC_CREDENTIAL"] = credential
    arguments = [f"--options={json.dumps(options)}", *(["--detach"] if detach else [])]
    root_to = "make namespaces, cgroups and mounts" if options["nodes"] else None
    become(command("up", *arguments), store, root_to=root_to)


def _file_option(name: str, meaning: str) -> Callable[[F], F]:
    path = click.Path(exists=True, dir_okay=False, readable=False)
    return click.option(name, type=path, callback=lambda _, __, text: text and os.path.abspath(text), help=meaning)


@click.command()
@host_options
@click.option("--nodes", type=click.IntRange(0, 64), default=1, show_default=True, help="Nodes on this host.")
@store_option
@click.option("--replicas", type=click.IntRange(0, 64), default=1, show_default=True, help="Of each control service.")
@click.option("--servers", type=click.Choice(["1", "3"]), default="1", show_default=True, help="NATS servers here.")
@click.option("--listen", metavar="HOST[:PORT]", help="The bus's address.  [default: 127.0.0.1, and a free port]")
@click.option("--http", metavar="HOST[:PORT]", help="The gateway's address.  [default: beside the bus]")
@click.option("--advertise", metavar="HOST", help="What others call this host, if not the address of --listen.")
@click.option("--peers", metavar="A,B,C", help="The three control hosts of the cluster, this one among them.")
@click.option("--credential", callback=read_credential, help="From `dsec node credential --control`, or its file.")
@click.option("--tls/--no-tls", default=None, help="Encrypt the bus.  [default: unless it is on loopback]")
@_file_option("--tls-cert", "Your certificate for this host.  [default: a generated one]")
@_file_option("--tls-key", "Its key.")
@_file_option("--tls-ca", "The authority behind it.  [default: the system's]")
def up(detach: bool, store: str | None, credential: str | None, **options: Any) -> None:
    """Start a cluster in DSEC_HOME, and restart any service of it that dies."""
    options["servers"] = int(options["servers"])
    certificate = options["tls_cert"]
    mistakes = {
        "--tls-cert and --tls-key go together": bool(certificate) != bool(options["tls_key"]),
        "--tls-ca needs --tls-cert": options["tls_ca"] and not certificate,
        "--no-tls leaves no use for --tls-cert": certificate and options["tls"] is False,
        "with --peers each host runs one server, so leave --servers out": options["peers"] and options["servers"] > 1,
        "--replicas 0 needs --peers, since some host must run the services": not (
            options["replicas"] or options["peers"]
        ),
        "--swap, --label and --name are for a host with a node": not options["nodes"]
        and (options["swap"] or options["labels"] or options["name"]),
    }
    for mistake, made in mistakes.items():
        if made:
            raise click.UsageError(mistake)
    start(detach, store, credential, options)


@click.command()
def down() -> None:
    """Stop what runs in DSEC_HOME, with all its sandboxes. Images and the event log stay."""
    run = home() / "run"
    ours = run.is_dir() and run.stat().st_uid == os.geteuid()  # started without a node, and so without root
    become(command("down"), root_to=None if ours else "stop the services and remove their cgroups")


@click.command()
@store_option
def doctor(store: str | None) -> None:
    """Check that this host can run a node, and say how to get what it lacks. With --store, test that too."""
    become(command("doctor"), store)


@click.command()
@click.option("--ready", is_flag=True, help="Also exit with 1 while any service is not ready, as a health check.")
@json_option
def status(ready: bool, as_json: bool) -> None:
    """Show the services of the cluster in DSEC_HOME. Exits with 1 if it is not running."""
    asked = subprocess.run(command("status"), stdout=subprocess.PIPE)
    if asked.returncode:
        sys.exit(asked.returncode)
    report = json.loads(asked.stdout)
    if as_json:
        print_json(report)
    elif report["running"]:
        click.echo(f"Home:  {report['home']}\nBus:   {report['url']}\nStore: {report['store']}")
        click.echo(f"VMs:   {report['virtualization'] or 'none; see `dsec doctor`'}\n")
        print_table(
            ["SERVICE", "NODE", "PID", "STATE", "RESTARTS", "METRICS"],
            (
                [
                    item["name"],
                    item["node"],
                    item["pid"],
                    "ready" if item["ready"] else "starting",
                    item["restarts"],
                    item["metrics"] and f"{item['metrics']}/metrics",
                ]
                for item in report["services"]
            ),
        )
    elif report["abandoned"]:
        click.echo(f"The cluster in {report['home']} has lost its supervisor. Run `dsec down` or `dsec up`.")
    elif os.environ.get("DSEC_URL"):
        click.echo(f"No cluster is running in {report['home']}. `dsec top` shows the one at DSEC_URL.")
    else:
        click.echo(f"No cluster is running in {report['home']}. `dsec up` starts one.")
    starting = not report["services"] or not all(item["ready"] for item in report["services"])
    sys.exit(1 if not report["running"] or (ready and starting) else 0)
