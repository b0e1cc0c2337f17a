"""`dsec cp`."""

import os
import posixpath
import re

import click

import dsec
from dsec.cli.progress import Bar

REMOTE = re.compile(r"([A-Za-z0-9][A-Za-z0-9_-]*):(.*)", re.DOTALL)


def _is_directory(sandbox: "dsec.Sandbox", path: str, user: str | None) -> bool:
    return sandbox.files.exists(f"{path}/.", user=user)


def _inside(target: str, source: str) -> str:
    """Where `cp -r` puts a directory, given an existing one as its target."""
    name = posixpath.basename(source.rstrip("/"))
    return target if name in ("", ".", "..") else posixpath.join(target, name)


def _upload(sandbox: "dsec.Sandbox", source: str, target: str, user: str | None) -> None:
    is_tree = os.path.isdir(source)
    if is_tree and _is_directory(sandbox, target, user):
        target = _inside(target, source)
    with Bar("Uploading", None if is_tree else os.path.getsize(source), of_bytes=True) as bar:
        sandbox.files.upload(source, target, user=user, progress=bar.done)


def _download(sandbox: "dsec.Sandbox", source: str, target: str, user: str | None) -> None:
    entry = sandbox.files.stat(source, user=user)
    if os.path.isdir(target) and _is_directory(sandbox, source, user):
        target = _inside(target, source)
    with Bar("Downloading", entry.size if entry.type == "file" else None, of_bytes=True) as bar:
        sandbox.files.download(source, target, user=user, progress=bar.done)


@click.command()
@click.argument("source")
@click.argument("target")
@click.option("--user", "-u", metavar="USER[:GROUP]", help="Read or write as this user of the sandbox.")
def cp(source: str, target: str, user: str | None) -> None:
    """Copy a file or a tree, as `cp -r` would. One of SOURCE and TARGET is SANDBOX:PATH.

    End SOURCE with /. to copy what is in a directory. Write a local name that has a colon as ./NAME.
    """
    remote_source, remote_target = REMOTE.fullmatch(source), REMOTE.fullmatch(target)
    if bool(remote_source) == bool(remote_target):
        raise click.UsageError("Exactly one of SOURCE and TARGET must be SANDBOX:PATH.")
    with dsec.Client() as client:
        if remote_source:
            _download(client.attach(remote_source[1]), remote_source[2] or ".", target, user)
        elif remote_target:
            _upload(client.attach(remote_target[1]), source, remote_target[2] or ".", user)
