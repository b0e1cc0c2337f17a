"""`dsec image`."""

import time
import warnings
from typing import Any

import click

import dsec
from dsec.cli.image_check import check
from dsec.cli.image_sources import PLATFORM, build, byte_progress, export, import_
from dsec.cli.output import json_option, print_json, print_table


@click.group(commands=[build, check, export, import_])
def image() -> None:
    """Add and manage images. Any image can be a base, or a layer on top of one."""


def _size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


@image.command()
@click.argument("source")
@click.argument("name", required=False)
@click.option("--at", metavar="PATH", help="Where the files appear in a sandbox.  [default: /]")
@click.option("--owner", metavar="UID[:GID]", help="The owner of every file.")
@click.option("--commit", metavar="REVISION", help="Pack a git repository as it was then, with no later history.")
@PLATFORM
def add(source: str, name: str | None, **options: Any) -> None:
    """Add SOURCE as the image NAME, and print its digest.

    SOURCE is a directory, a tar file, docker://IMAGE, docker-daemon:IMAGE, docker-archive:PATH or oci:PATH.
    The last four are their own NAME by default.
    """
    with dsec.Client() as client, byte_progress(f"Adding {name or source}") as progress, warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # the notes are printed below
        added = client.images.add(source, name, progress=progress, **options)
    for note in added.notes:
        click.echo(f"dsec: {note}", err=True)
    click.echo(f"{added.name}@{added.digest}")


@image.command()
@json_option
def ls(as_json: bool) -> None:
    """List images."""
    with dsec.Client() as client:
        found = client.images.list()
    if as_json:
        print_json([info.model_dump(mode="json", exclude={"v"}) for info in found])
        return
    rows = [
        [
            info.name,
            info.digest[:12],
            len(info.layers),
            _size(info.size),
            time.strftime("%F %R", time.localtime(info.created)),
        ]
        for info in found
    ]
    print_table(["NAME", "DIGEST", "LAYERS", "SIZE", "CREATED"], rows)


@image.command()
@click.argument("source", metavar="IMAGE")
@click.argument("name")
def tag(source: str, name: str) -> None:
    """Point the tag NAME at IMAGE."""
    with dsec.Client() as client:
        client.images.tag(source, name)


@image.command()
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
def rm(names: tuple[str, ...]) -> None:
    """Remove tags. `dsec image gc` then frees the space."""
    with dsec.Client() as client:
        for name in names:
            client.images.remove(name)


@image.command()
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
def prefetch(names: tuple[str, ...]) -> None:
    """Bring whole images into every node's cache."""
    with dsec.Client() as client:
        for name in names:
            with byte_progress(f"Fetching {name}") as progress:
                client.images.prefetch(name, progress=progress)


@image.command()
def gc() -> None:
    """Delete what no tag, sandbox or import under way needs."""
    with dsec.Client() as client, byte_progress("Deleting") as progress:
        freed = client.images.gc(progress=progress)
    click.echo(f"Freed {_size(freed)}.")
