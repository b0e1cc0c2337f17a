"""`dsec create`, `ps` and `stop`."""

import asyncio
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import click

import dsec
from dsec import blocking
from dsec.cli.options import given, label_option, sandbox_options
from dsec.cli.output import json_option, print_json, print_table
from dsec.cli.progress import Bar

job_filter = click.option("--job", metavar="NAME", help="Only this job's.")


def _age(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"


def _stop_all(sandboxes: "list[dsec.Sandbox]") -> None:
    with Bar("Stopping", len(sandboxes)) as bar, ThreadPoolExecutor(32) as pool:
        for count, _ in enumerate(pool.map(dsec.Sandbox.stop, sandboxes), 1):
            bar.done(count)


async def _create_all(
    client: "dsec.AsyncClient", count: int, image: str, options: dict[str, Any], bar: Bar
) -> "list[dsec.AsyncSandbox]":
    """One coroutine, so that Ctrl-C cannot fall between a sandbox's arrival and our noting it."""
    made: list[Any] = []
    try:
        async for sandbox in client.create_each(count, image, on_wait=bar.waiting_for, **options):
            made.append(sandbox)
            bar.done(len(made))
    except BaseException:
        await asyncio.gather(*(sandbox.stop() for sandbox in made if not sandbox.key), return_exceptions=True)
        raise
    return made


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
            made = blocking.wait(_create_all(client.aio, count, image, given(options), bar))
        if as_json:
            print_json([client.info(sandbox.id).model_dump() for sandbox in made])
        else:
            click.echo("\n".join(sandbox.id for sandbox in made))


@click.command()
@job_filter
@label_option("Only those with this label.")
@click.option("--quiet", "-q", is_flag=True, help="Print only ids.")
@json_option
def ps(job: str | None, labels: dict[str, str], quiet: bool, as_json: bool) -> None:
    """List the sandboxes that have not ended, oldest first."""
    with dsec.Client() as client:
        found = client.list_info(job=job, labels=labels)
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
@click.argument("ids", nargs=-1, metavar="[SANDBOX]...")
@job_filter
@label_option("Only those with this label.")
@click.option("--all", "everything", is_flag=True, help="Every sandbox of the project.")
def stop(ids: tuple[str, ...], job: str | None, labels: dict[str, str], everything: bool) -> None:
    """Stop sandboxes, by id or by filter. One that has already ended is no error."""
    if bool(ids) == (everything or job is not None or bool(labels)):
        raise click.UsageError("Give either sandbox ids, or --job, --label or --all.")
    with dsec.Client() as client:
        chosen, unknown = [] if ids else client.list(job=job, labels=labels), []
        for sandbox_id in ids:
            try:
                if client.info(sandbox_id).state != "ended":
                    with contextlib.suppress(dsec.NotFound, dsec.SandboxLost):  # it has ended just now
                        chosen.append(client.attach(sandbox_id))
            except (dsec.NotFound, dsec.InvalidRequest) as error:
                unknown.append(str(error))
        _stop_all(chosen)
    if unknown:
        raise dsec.NotFound("\n".join(unknown))
