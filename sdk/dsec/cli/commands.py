"""`dsec run`, `exec` and `shell`."""

import contextlib
import os
import shlex
import signal
import sys
from typing import Any

import click

import dsec
from dsec.cli import terminal
from dsec.cli.options import F, context_options, given, sandbox_options, together
from dsec.cli.progress import Bar

INTERACTIVE_SHELL = "command -v bash >/dev/null && exec bash; exec sh"
ENDINGS = {
    "timeout": "the command ran out of time",
    "oom": "the sandbox ran out of memory",
    "crashed": "the sandbox has been wrecked from inside",
}
ABANDONED = 60
"""Seconds of idleness after which the sandbox of a killed `dsec run` stops."""


class TargetThenCommand(click.Command):
    """Options may stand on either side of the image or sandbox. From the command's first word on, none is ours."""

    allow_interspersed_args = False

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words = self.make_parser(ctx).parse_args(list(args))[0].get("command")
        if not (isinstance(words, tuple) and words):
            return super().parse_args(ctx, args)
        rest = super().parse_args(ctx, [*args[: -len(words)], *words[1:]])
        ctx.params["target"] = words[0]
        return rest


def _stream_options(function: F) -> F:
    return together(
        click.option("--timeout", type=float, metavar="SECONDS", help="End the command after this long."),
        click.option("--tty", "-t", is_flag=True, help="Give the command a terminal."),
        click.option(
            "--stdin/--no-stdin", "-i/-n", default=None, help="Pass input on.  [default: unless it is a terminal]"
        ),
    )(function)


def _line(words: tuple[str, ...]) -> str | list[str]:
    """One argument that is more than a plain word is a line for the shell."""
    return words[0] if len(words) == 1 and shlex.quote(words[0]) != words[0] else list(words)


def _execute(sandbox: "dsec.Sandbox", line: str | list[str], tty: bool, stdin: bool | None, **options: Any) -> int:
    """Run a command on our own streams, and return its exit code. If we are interrupted, it ends too."""
    interactive = os.isatty(terminal.STDIN)
    if stdin is None:
        stdin = tty or not interactive
    if tty:
        options["env"] = {"TERM": os.environ.get("TERM", "xterm"), **options.get("env", {})}
    process = sandbox.spawn(line, pty=tty and terminal.size(), stdin=None if stdin else b"", **given(options))
    try:
        with terminal.raw(process) if tty and stdin and interactive else contextlib.nullcontext():
            if stdin:
                terminal.send_input(process)
            terminal.print_output(process)
    except (SystemExit, OSError) as interruption:
        with contextlib.suppress(dsec.Error):
            process.kill()
        if isinstance(interruption, BrokenPipeError):
            return 128 + signal.SIGPIPE
        raise
    if process.truncated:
        raise dsec.QuotaExceeded("part of the output was dropped, because nothing read it for a long time")
    assert process.exit_code is not None
    if process.exit_code >= 124 and (ending := ENDINGS.get(process.wait().status)):
        click.echo(f"dsec: {ending}", err=True)
    return process.exit_code


@click.command(cls=TargetThenCommand)
@click.argument("command", nargs=-1, required=True, metavar="IMAGE [--] COMMAND...")
@sandbox_options
@_stream_options
def run(
    target: str, command: tuple[str, ...], timeout: float | None, tty: bool, stdin: bool | None, **options: Any
) -> None:
    """Run a command in a new sandbox, stop the sandbox, and exit with the command's code."""
    with dsec.Client() as client, contextlib.ExitStack() as stack:
        with Bar("Creating") as bar:
            options = {"idle_timeout": ABANDONED, **given(options)}
            sandbox = stack.enter_context(client.create(target, on_wait=bar.waiting_for, **options))
        code = _execute(sandbox, _line(command), tty, stdin, timeout=timeout)
    sys.exit(code)


@click.command("exec", cls=TargetThenCommand)
@click.argument("command", nargs=-1, required=True, metavar="SANDBOX [--] COMMAND...")
@context_options
@_stream_options
def exec_(target: str, command: tuple[str, ...], **options: Any) -> None:
    """Run a command in a sandbox, and exit with the command's code."""
    with dsec.Client() as client:
        sys.exit(_execute(client.attach(target), _line(command), **options))


@click.command()
@click.argument("sandbox")
@context_options
def shell(sandbox: str, **options: Any) -> None:
    """Open bash, or else sh, in a sandbox. Leaving the shell does not stop the sandbox."""
    with dsec.Client() as client:
        tty = os.isatty(terminal.STDIN)
        sys.exit(_execute(client.attach(sandbox), INTERACTIVE_SHELL, tty, stdin=True, **options))
