"""`dsec image import`, `export` and `build`."""

import contextlib
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import click

import dsec
from dsec.cli import FAILED
from dsec.cli.output import printable
from dsec.cli.progress import Bar
from dsec.cli.text import read_text

PLATFORM = click.option("--platform", metavar="OS/ARCH", help="Of a Docker image.  [default: the cluster's]")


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


def _listed(path: str) -> Iterator[str | tuple[str, str]]:
    for number, line in enumerate(read_text(path).split("\n"), 1):
        match re.sub(r"(^|\s)#.*", "", line).split():
            case [source]:
                yield source
            case [source, name]:
                yield source, name
            case [_, _, *_]:
                raise dsec.InvalidRequest(f"{path}:{number}: a line is SOURCE, or SOURCE NAME")


@click.command("import")
@click.argument("sources", metavar="[SOURCE]...", nargs=-1)
@click.option("--file", "-f", "path", metavar="LIST", help="A file, or -, with SOURCE or SOURCE NAME on each line.")
@click.option("--parallel", "-j", type=click.IntRange(min=1), default=4, show_default=True, help="Images at once.")
@click.option("--refresh", is_flag=True, help="Ask the registry again about images that are here already.")
@PLATFORM
def import_(sources: tuple[str, ...], path: str | None, parallel: int, refresh: bool, platform: str | None) -> None:
    """Import many Docker images. After an interruption or a failure, the same command does what is left."""
    if not (sources or path):
        raise click.UsageError("name the images, or a list of them with --file")
    wanted = list(dict.fromkeys([*sources, *(_listed(path) if path else ())]))
    finished = failed = 0

    def report(outcome: "dsec.ImageInfo | dsec.Error") -> None:
        nonlocal finished, failed
        finished += 1
        if isinstance(outcome, dsec.Error):
            failed += 1
            print(f"dsec: {printable(str(outcome))}", file=sys.stderr)
        else:
            for note in outcome.notes:
                print(f"dsec: {outcome.name}: {note}", file=sys.stderr)
            click.echo(f"{outcome.name}@{outcome.digest}")

    def progress(done: int, _: int | None) -> None:
        bar.done(done, f"Imported {finished:,} of {len(wanted):,} images")

    with dsec.Client() as client, Bar("Importing", of_bytes=True) as bar, warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # the notes are printed above
        client.images.add_many(
            wanted,
            parallel=parallel,
            refresh=refresh,
            platform=platform,
            return_exceptions=True,
            progress=progress,
            on_done=report,
        )
    if failed:
        click.echo(f"dsec: {failed:,} of {len(wanted):,} images failed; the same command tries them again", err=True)
        sys.exit(FAILED)


@click.command()
@click.argument("name", metavar="IMAGE")
@click.argument("target")
def export(name: str, target: str) -> None:
    """Give an image to Docker.

    TARGET is a file for `docker load`, - for standard output, docker-archive:PATH[:NAME] or docker-daemon:[NAME].
    """
    if target == "-" and sys.stdout.isatty():
        raise click.UsageError("standard output is a terminal; name a file, or pipe it to `docker load`")
    with dsec.Client() as client, byte_progress(f"Exporting {name}") as progress:
        client.images.export(name, sys.stdout.buffer if target == "-" else target, progress=progress)


@click.command()
@click.argument("context", default=".", type=click.Path(path_type=Path))
@click.option("--tag", "-t", "name", required=True, metavar="NAME", help="The new image's name.")
@click.option("--file", "-f", "dockerfile", metavar="PATH", help="The Dockerfile.  [default: CONTEXT/Dockerfile]")
@click.option("--build-arg", "pairs", multiple=True, metavar="NAME[=VALUE]", help="An ARG; by default from this shell.")
@click.option("--target", metavar="STAGE", help="Stop at this stage.")
@click.option("--no-cache", is_flag=True, help="Run every step again.")
@click.option("--cpu", type=float, help="Cores for each step.")
@click.option("--memory", metavar="SIZE", help="For each step.")
@click.option("--disk", metavar="SIZE", help="What each step may write.")
@click.option("--network", multiple=True, metavar="RULE", help="Let RUN reach a service, domain or address.")
@click.option("--timeout", type=float, default=3600, metavar="SECONDS", show_default=True, help="For each RUN.")
@click.option("--quiet", "-q", is_flag=True, help="Print only the image's digest.")
def build(
    context: Path,
    name: str,
    dockerfile: str | None,
    pairs: tuple[str, ...],
    target: str | None,
    no_cache: bool,
    cpu: float | None,
    memory: str | None,
    disk: str | None,
    network: tuple[str, ...],
    timeout: float,
    quiet: bool,
) -> None:
    """Build an image from a Dockerfile, in sandboxes."""
    split = (pair.partition("=") for pair in pairs)
    args = {key: value if equals else os.environ[key] for key, equals, value in split if equals or key in os.environ}
    with dsec.Client() as client:
        built = client.images.build(
            context,
            name,
            dockerfile=dockerfile,
            args=args,
            target=target,
            cache=not no_cache,
            cpu=cpu,
            memory=memory,
            disk=disk,
            network=network,
            timeout=timeout,
            on_output=None if quiet else lambda text: click.echo(text, nl=False, err=True),
        )
    click.echo(f"{built.name}@{built.digest}")
