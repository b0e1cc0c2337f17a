"""Naming sandboxes on a command line: by id, by key, or by filter."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import click

import dsec
from dsec.cli.options import F, label_option, together
from dsec.cli.progress import Bar

T = TypeVar("T")

job_filter = click.option("--job", metavar="NAME", help="Only this job's.")
key_filter = click.option("--key", help="Only the one with this key.")


def matching(client: "dsec.Client", job: str | None, key: str | None, labels: dict[str, str]) -> "list[dsec.Info]":
    return [info for info in client.list_info(job=job, labels=labels) if key in (None, info.key)]


def one_sandbox(function: F) -> F:
    return together(
        click.argument("sandbox", required=False),
        click.option("--job", metavar="NAME", help="With --key: the sandbox's job."),
        click.option("--key", help="Name the sandbox by its key."),
    )(function)


def the_id(client: "dsec.Client", sandbox: str | None, job: str | None, key: str | None) -> str:
    """A key names its latest sandbox, even one that has ended."""
    if (sandbox is None) == (key is None) or (sandbox and job):
        raise click.UsageError("Give either a sandbox id, or --key and, if it has one, its --job.")
    if sandbox is not None:
        return sandbox
    found = [info.id for info in matching(client, job, key, {}) if info.job == job] or [
        f"{event['batch']}-0"
        for event in client.events()
        if event["type"] == "admitted" and (event["spec"].get("job"), event["spec"].get("key")) == (job, key)
    ]
    if not found:
        raise dsec.NotFound(f"no sandbox has the key {key!r} " + (f"in job {job}" if job else "and no job; add --job"))
    return found[-1]


def many_sandboxes(function: F) -> F:
    return together(
        click.argument("ids", nargs=-1, metavar="[SANDBOX]..."),
        job_filter,
        key_filter,
        label_option("Only those with this label."),
        click.option("--all", "everything", is_flag=True, help="Every sandbox of the project."),
    )(function)


def each(
    title: str,
    act: Callable[["dsec.Sandbox"], T],
    ids: tuple[str, ...],
    job: str | None,
    key: str | None,
    labels: dict[str, str],
    everything: bool,
    states: tuple[str, ...] | None = None,
) -> Iterator[T]:
    """Act on those that are in one of `states`. One that has ended is no error; an unknown id is, at the end."""
    if bool(ids) == (everything or job is not None or key is not None or bool(labels)):
        raise click.UsageError("Give either sandbox ids, or --job, --key, --label or --all.")
    with dsec.Client() as client:
        found, unknown = [] if ids else matching(client, job, key, labels), []
        for sandbox_id in ids:
            try:
                found.append(client.info(sandbox_id))
            except (dsec.NotFound, dsec.InvalidRequest) as error:
                unknown.append(str(error))

        def one(info: "dsec.Info") -> list[T]:
            with contextlib.suppress(dsec.NotFound, dsec.SandboxLost):  # it has ended just now
                return [act(dsec.Sandbox(client.aio._handle(info)))]
            return []

        chosen = [info for info in reversed(found) if (info.state in states if states else info.state != "ended")]
        with Bar(title, len(chosen)) as bar, ThreadPoolExecutor(32) as pool:
            for count, results in enumerate(pool.map(one, chosen), 1):
                bar.done(count)
                yield from results
    if unknown:
        raise dsec.NotFound("\n".join(unknown))
