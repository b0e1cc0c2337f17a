"""`dsec image`."""

import contextlib
import time
import warnings
from collections.abc import Callable, Iterator

import click

import dsec
from dsec.cli.output import json_option, print_json, print_table, printable
from dsec.cli.progress import Bar


@click.group()
def image() -> None:
    """Add and manage images. Any image can be a base, or a layer on top of one."""


@contextlib.contextmanager
def byte_progress(title: str) -> Iterator[Callable[[int, int | None], None]]:
    """A `progress=` argument that draws a bar. The bar is made once the total is known."""
    with contextlib.ExitStack() as stack:
        bars: dict[int | None, Bar] = {}

        def show(done: int, total: int | None) -> None:
            if total not in bars:
                stack.close()
                bars.clear()
                bars[total] = stack.enter_context(Bar(printable(title), total, of_bytes=True))
            bars[total].done(done)

        yield show


def _size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


@image.command()
@click.argument("source")
@click.argument("name")
@click.option("--at", metavar="PATH", help="Where the files appear in a sandbox.  [default: /]")
@click.option("--owner", metavar="UID[:GID]", help="The owner of every file.")
@click.option("--commit", metavar="REVISION", help="Pack a git repository as it was then, with no later history.")
def add(source: str, name: str, at: str | None, owner: str | None, commit: str | None) -> None:
    """Add a directory or a tar file as the image NAME, and print its digest."""
    with dsec.Client() as client, byte_progress(f"Adding {name}") as progress, warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # the notes are printed below
        added = client.images.add(source, name, at=at, owner=owner, commit=commit, progress=progress)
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
