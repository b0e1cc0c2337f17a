"""`dsec create`, `ps` and `stop`."""

import time
from typing import Any

import click

import dsec
from dsec.cli.choosing import each, job_filter, key_filter, many_sandboxes, matching
from dsec.cli.options import given, label_option, sandbox_options
from dsec.cli.output import json_option, print_json, print_table
from dsec.cli.progress import Bar


def _age(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"


@click.command()
@click.argument("image", default="python")
@click.option("--count", "-n", type=click.IntRange(min=1), default=1, help="How many.")
@click.option("--key", help="Creating again with this key gives the same sandbox, while it is unused.")
@sandbox_options
@json_option
def create(image: str, count: int, as_json: bool, **options: Any) -> None:
    """Create sandboxes and print their ids. If one fails, or on Ctrl-C, those without a key are stopped."""
    with dsec.Client() as client:
        with Bar("Creating", count if count > 1 else None) as bar:
            made = (
                client.create_many(count, image, on_wait=bar.waiting_for, progress=bar.done, **given(options))
                if count > 1
                else [client.create(image, on_wait=bar.waiting_for, **given(options))]
            )
        if as_json:
            print_json([client.info(sandbox.id).model_dump() for sandbox in made])
        else:
            click.echo("\n".join(sandbox.id for sandbox in made))


@click.command()
@job_filter
@key_filter
@label_option("Only those with this label.")
@click.option("--quiet", "-q", is_flag=True, help="Print only ids.")
@json_option
def ps(job: str | None, key: str | None, labels: dict[str, str], quiet: bool, as_json: bool) -> None:
    """List the sandboxes that have not ended, oldest first."""
    with dsec.Client() as client:
        found = matching(client, job, key, labels)
    if as_json:
        print_json([info.model_dump() for info in found])
    elif quiet:
        click.echo("".join(f"{info.id}\n" for info in found), nl=False)
    else:
        now = time.time()
        print_table(
            ["ID", "STATE", "IMAGE", "NODE", "AGE", "JOB", "KEY", "DETAIL"],
            (
                [
                    *(info.id, info.state, "+".join([info.image, *info.layers]), info.node),
                    *(_age(now - info.created_at), info.job, info.key, info.detail),
                ]
                for info in found
            ),
        )


@click.command()
@many_sandboxes
def stop(**choice: Any) -> None:
    """Stop sandboxes, by id or by filter. One that has already ended is no error."""
    list(each("Stopping", dsec.Sandbox.stop, **choice))
