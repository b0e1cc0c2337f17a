"""`dsec pause`, `resume`, `fork`, `snapshot` and `diff`."""

from typing import Any

import click

import dsec
from dsec.cli.choosing import each, many_sandboxes, one_sandbox, the_id
from dsec.cli.output import json_option, print_json, printable

exclude_option = click.option("--exclude", multiple=True, metavar="GLOB", help="Leave these paths out.")


def report_freed(size: int) -> None:
    click.echo(f"Freed {size / 2**20:,.1f} MiB.")


@click.command()
@many_sandboxes
def pause(**choice: Any) -> None:
    """Freeze sandboxes and push their memory out. Any later command resumes one."""
    report_freed(sum(each("Pausing", dsec.Sandbox.pause, states=("running",), **choice)))


@click.command()
@many_sandboxes
def resume(**choice: Any) -> None:
    """Let paused sandboxes go on."""
    list(each("Resuming", dsec.Sandbox.resume, states=("paused",), **choice))


@click.command()
@one_sandbox
@click.option("--count", "-n", type=click.IntRange(min=1), default=1, help="How many.")
@click.option("--drop-processes", is_flag=True, help="Fork a container although it has background processes.")
@json_option
def fork(count: int, drop_processes: bool, as_json: bool, **choice: Any) -> None:
    """Create sandboxes that start from a sandbox's present state, and print their ids."""
    with dsec.Client() as client:
        children = client.attach(the_id(client, **choice)).fork(count, drop_processes=drop_processes)
        if as_json:
            print_json([client.info(child.id).model_dump() for child in children])
        else:
            click.echo("\n".join(child.id for child in children))


@click.command()
@click.argument("sandbox")
@click.argument("name")
@exclude_option
@json_option
def snapshot(sandbox: str, name: str, exclude: tuple[str, ...], as_json: bool) -> None:
    """Make the image NAME: the sandbox's own, with its changes as one more layer."""
    with dsec.Client() as client:
        image = client.attach(sandbox).snapshot(name, exclude=exclude)
    if as_json:
        print_json(image.model_dump())
    else:
        click.echo(f"{image.name}@{image.digest}")


@click.command()
@one_sandbox
@exclude_option
@json_option
def diff(exclude: tuple[str, ...], as_json: bool, **choice: Any) -> None:
    """List the paths that were added (A), modified (M) or deleted (D) since the baseline."""
    with dsec.Client() as client:
        changes = client.attach(the_id(client, **choice)).diff(exclude=exclude)
    if as_json:
        print_json([change._asdict() for change in changes])
    else:
        click.echo("".join(f"{kind[0].upper()} {printable(path)}\n" for kind, path in changes), nl=False)
