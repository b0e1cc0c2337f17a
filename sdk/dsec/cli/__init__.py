"""The `dsec` command. A command's module is imported only when that command runs."""

import gc
import importlib
import os
import signal
import sys

import click

from dsec_schemas.errors import Error
from dsec_schemas.importing import without_aiohttp

COMMANDS = {
    "up": ("cluster", "Start a local cluster."),
    "down": ("cluster", "Stop the local cluster and all its sandboxes."),
    "status": ("cluster", "Show the local cluster's services."),
    "env": ("env", "Print the variables that point a client at the cluster."),
    "doctor": ("cluster", "Check that this host can run a node."),
    "image": ("image", "Add and manage images and layers."),
    "run": ("commands", "Run a command in a new sandbox, then stop it."),
    "create": ("sandboxes", "Create sandboxes and print their ids."),
    "exec": ("commands", "Run a command in a sandbox."),
    "shell": ("commands", "Open an interactive shell in a sandbox."),
    "cp": ("copy", "Copy files to or from a sandbox."),
    "ps": ("sandboxes", "List sandboxes."),
    "stop": ("sandboxes", "Stop sandboxes."),
    "pause": ("states", "Freeze sandboxes and push their memory out."),
    "resume": ("states", "Let paused sandboxes go on."),
    "fork": ("states", "Create sandboxes from a sandbox's present state."),
    "snapshot": ("states", "Make an image from a sandbox."),
    "diff": ("states", "List the files that have changed in a sandbox."),
    "job": ("job", "List, pause, resume and stop jobs."),
    "trajectory": ("trajectory", "Show, export or run again what a sandbox did."),
    "top": ("top", "Show what nodes, jobs and sandboxes use."),
    "events": ("events", "Print the event log."),
    "replay": ("replay", "Rebuild the state at a moment, or explain one sandbox."),
    "loadgen": ("loadgen", "Offer a load and report how it was served."),
    "asyncapi": ("asyncapi", "Print the bus's messages as an AsyncAPI document."),
    "node": ("node", "Add hosts to a cluster."),
    "project": ("project", "Manage projects and their quotas."),
    "token": ("token", "Issue, list and revoke tokens."),
}
"""Each command's module, and its line in `dsec --help`."""

FAILED = 125
"""The exit code when dsec itself fails, which sets it apart from a sandboxed command's usual codes."""


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        members = vars(importlib.import_module(f"dsec.cli.{COMMANDS[cmd_name][0]}")).values()
        return next(item for item in members if isinstance(item, click.Command) and item.name == cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="dsec-platform", prog_name="dsec")
def dsec() -> None:
    """Sandboxes for agentic RL training and evaluation.

    Commands use the cluster at DSEC_URL with DSEC_TOKEN if those are set, else the one in DSEC_HOME.
    """


def _interrupt(number: int, _frame: object) -> None:
    """Unwind, so that whatever the command made is stopped on the way out."""
    raise SystemExit(128 + number)


def _put_off_collecting() -> None:
    """Imports make many objects and no garbage. A short command never collects, and a long one starts late."""
    usual = gc.get_threshold()
    gc.set_threshold(150_000)
    gc.callbacks.append(lambda *_: gc.set_threshold(*usual))


def main() -> None:
    _put_off_collecting()
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")  # the search reads every installed package
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _interrupt)
    try:
        with without_aiohttp():
            dsec(prog_name="dsec")
    except (Error, OSError) as error:
        cause = (
            f"{os.fsdecode(error.filename)}: {error.strerror}"
            if isinstance(error, OSError) and error.filename
            else error
        )
        click.echo(f"dsec: {cause}", err=True)
        sys.exit(FAILED)
    finally:
        gc.freeze()  # else Python's exit goes through every object, several times
