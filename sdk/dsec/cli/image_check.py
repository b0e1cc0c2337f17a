"""`dsec image check`."""

import sys
from typing import TYPE_CHECKING, Any

import click

import dsec
from dsec.blocking import wait
from dsec.cli.options import context_options, given
from dsec.cli.output import json_option, print_json, printable
from dsec.cli.progress import Bar
from dsec.cli.text import read_text

if TYPE_CHECKING:
    from dsec.checking import Task


def _tasks(image: str | None, path: str | None, shared: dict[str, Any]) -> list["Task"]:
    from dsec import text_files
    from dsec.checking import Task
    from dsec_schemas import wire

    if not path:
        return [wire.build(Task, image=image, **shared)]
    tasks = []
    for number, line in text_files.lines(path):
        fields = shared | text_files.json_object(path, number, line)
        try:
            tasks.append(wire.build(Task, **fields))
        except dsec.InvalidRequest as error:
            raise dsec.InvalidRequest(f"{path}, line {number}: {error}") from None
    if not tasks:
        raise dsec.InvalidRequest(f"{path} holds no task")
    return tasks


async def _check_all(tasks: list["Task"], parallel: int, bar: Bar) -> list[list[str]]:
    import asyncio

    from dsec.checking import check

    slots, finished = asyncio.Semaphore(parallel), 0

    async def faults(task: "Task") -> list[str]:
        nonlocal finished
        async with slots:
            try:
                return (await check(client, task)).faults
            except dsec.Error as error:
                return [f"not checked: {error}"]
            finally:
                bar.done(finished := finished + 1)

    async with dsec.AsyncClient() as client:
        return await asyncio.gather(*map(faults, tasks))


@click.command()
@click.argument("image", required=False)
@click.option("--file", "-f", "path", metavar="TASKS", help="A file, or -, with a JSON object for each task on a line.")
@click.option("--test", metavar="COMMAND", help="The command that grades the task.")
@click.option("--solution", metavar="SCRIPT", help="A file with the reference solution, as a shell script.")
@click.option("--setup", metavar="COMMAND", help="Runs before the baseline.")
@click.option("--layer", "-l", "layers", multiple=True, metavar="NAME", help="A layer that the agent has.")
@click.option("--test-layer", "test_layers", multiple=True, metavar="NAME", help="A layer that only the grader has.")
@click.option("--keep", multiple=True, metavar="PATH", help="The grader gets the changes under it.")
@click.option("--junit", metavar="PATH", help="The report that the command writes.")
@click.option("--require", multiple=True, metavar="TEST", help="A test that must pass.")
@click.option("--allow", multiple=True, metavar="GLOB", help="Keep such files, though they could steer the runner.")
@click.option("--mode", type=click.Choice(["sealed", "live", "in_place"]), help="[default: sealed]")
@click.option("--network", multiple=True, metavar="RULE", help="For the set-up and the solution.")
@click.option("--memory", "-m", metavar="SIZE", help="The limit on memory.")
@click.option("--timeout", type=float, metavar="SECONDS", help="For each command.  [default: 600]")
@click.option("--parallel", "-j", type=click.IntRange(min=1), default=8, show_default=True, help="Tasks at once.")
@context_options
@json_option
def check(image: str | None, path: str | None, parallel: int, as_json: bool, **options: Any) -> None:
    """Confirm that a task's reference solution passes and an empty one fails. Exits with 1 if not.

    With --file, the options are defaults for every task.
    """

    if bool(image) == bool(path):
        raise click.UsageError("name one image, or a file of tasks with --file")
    if options["solution"]:
        options["solution"] = read_text(options["solution"])
    tasks = _tasks(image, path, given(options))
    with Bar("Checking", len(tasks)) as bar:
        found = wait(_check_all(tasks, parallel, bar))
    rows = [(task.name or task.image, faults) for task, faults in zip(tasks, found, strict=True)]
    if as_json:
        print_json([{"task": name, "ok": not faults, "faults": faults} for name, faults in rows])
    else:
        click.echo("\n".join(printable(f"{name}: {'; '.join(faults) or 'ok'}") for name, faults in rows))
    sys.exit(any(found))
