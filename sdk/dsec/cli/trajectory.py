"""`dsec trajectory`."""

import contextlib
import difflib
import itertools
import sys
from typing import IO, Any

import click

import dsec
from dsec import blocking
from dsec.cli.choosing import one_sandbox, the_id
from dsec.cli.options import env_option
from dsec.cli.output import printable
from dsec.rerun import Repeat, Rerun, find_source

SHOWN_LINES, SHOWN_WIDTH, COMPARED_LINES = 10, 200, 2000


class ShowByDefault(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        named = not args or args[0] in self.commands or args[0] in ctx.help_option_names
        return super().parse_args(ctx, args if named else ["show", *args])


@click.group(cls=ShowByDefault)
def trajectory() -> None:
    """Show, export or run again what a sandbox did. `dsec trajectory SANDBOX` shows it."""


def _lines(data: bytes) -> list[str]:
    return data.decode(errors="replace").splitlines()


def _print_indented(lines: list[str], full: bool = False) -> None:
    for line in lines if full else lines[:SHOWN_LINES]:
        click.echo("      " + (line and printable(line if full else line[:SHOWN_WIDTH])))
    if not full and len(lines) > SHOWN_LINES:
        click.echo(f"      ... {len(lines) - SHOWN_LINES:,} more lines")


def _outcome(step: "dsec.Step") -> str:
    if not step.result:
        return f"{type(step.error).__name__}: {step.error}"
    if step.kind != "command":
        return "done"
    ending = f"exit {step.result.exit_code}" if step.result.status == "exited" else step.result.status
    return f"{ending}, {step.result.duration:.3f} s"


@trajectory.command()
@one_sandbox
@click.option("--full", is_flag=True, help="Print all of each output, not its first lines.")
@click.option("--json", "as_json", is_flag=True, help="Print JSONL, as `export` does.")
def show(full: bool, as_json: bool, **choice: Any) -> None:
    """Print each step, with its outcome and the start of its output."""
    with dsec.Client() as client:
        for step in client.trajectory(the_id(client, **choice)):
            if as_json:
                click.echo(step.to_json())
                continue
            click.echo(f"{step.index:>4}  {printable(step.call)}  -> {printable(_outcome(step))}")
            if step.kind == "record":
                _print_indented(_lines(step.input), full)
            elif step.kind == "command" and step.result:
                _print_indented(_lines(step.result.stdout_bytes) + _lines(step.result.stderr_bytes), full)


@trajectory.command()
@one_sandbox
@click.option("--output", "-o", type=click.File("w", lazy=True), default="-", help="Write to this file.")
def export(output: IO[str], **choice: Any) -> None:
    """Write each step as one line of JSON."""
    with dsec.Client() as client:
        for step in client.trajectory(the_id(client, **choice)):
            output.write(f"{step.to_json()}\n")
    output.flush()  # no step still makes a file


def _print_difference(part: str, then: object, now: object) -> None:
    if not (isinstance(then, bytes) and isinstance(now, bytes)):
        click.echo(printable(f"    {part} was {then!r:.500}, and is now {now!r:.500}"))
        return
    old, new = (data.splitlines(keepends=True) for data in (then, now))
    first = next(number for number, (a, b) in enumerate(itertools.zip_longest(old, new)) if a != b)
    click.echo(f"    {part} differs from line {first + 1} (- logged, + now):")
    old_text, new_text = ([repr(line)[2:-1] for line in side[first : first + COMPARED_LINES]] for side in (old, new))
    _print_indented([line for line in difflib.unified_diff(old_text, new_text, n=0) if line[:1] != "@"][2:])


def _print_repeat(repeat: Repeat, sandbox_id: str) -> None:
    whose = "" if repeat.sandbox == sandbox_id else f" of its ancestor {repeat.sandbox}"
    click.echo(f"Step {repeat.step.index}{whose} differs: {printable(repeat.step.call)}")
    for part, (then, now) in repeat.differences.items():
        _print_difference(part, then, now)


async def _rerun(
    client: "dsec.AsyncClient", sandbox_id: str, image: str | None, env: dict[str, str], go_on: bool, keep: bool
) -> bool:
    source = await find_source(client, sandbox_id)
    if missing := [name for name in source.env + source.secrets if name not in env]:
        click.echo(f"dsec: no log has the values of {printable(', '.join(missing))}; pass them with -e", err=True)
    secrets = {name: env.pop(name) for name in source.secrets if name in env}
    sandbox = await client.create(image or source.image, env=env, secrets=secrets, **source.options)
    count = different = 0
    try:
        async with contextlib.aclosing(Rerun(sandbox, secrets).steps(source.steps)) as repeats:
            async for repeat in repeats:
                count += 1
                if repeat.differences:
                    different += 1
                    _print_repeat(repeat, sandbox_id)
                    if not go_on:
                        break
    finally:
        if keep:
            click.echo(f"The new sandbox is {sandbox.id}.")
        else:
            await sandbox.stop()
    click.echo(f"Steps run again: {count}. Different: {different}.")
    return not different


@trajectory.command()
@one_sandbox
@click.option("--image", help="Start from this image, in place of the very one that the sandbox had.")
@env_option
@click.option("--all", "go_on", is_flag=True, help="Go on after the first difference.")
@click.option("--keep", is_flag=True, help="Leave the new sandbox running, to look inside.")
def rerun(image: str | None, env: dict[str, str], go_on: bool, keep: bool, **choice: Any) -> None:
    """Run the steps again in a fresh sandbox, and show where results first differ. Exits with 1 if they do."""
    with dsec.Client() as client:
        same = blocking.wait(_rerun(client.aio, the_id(client, **choice), image, env, go_on, keep))
    sys.exit(0 if same else 1)
