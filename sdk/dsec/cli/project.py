"""`dsec project`."""

from typing import Any

import click
from pydantic import ByteSize

import dsec
from dsec.cli.options import F, together
from dsec.cli.output import json_option, print_json, print_table
from dsec_schemas.project_requests import ProjectInfo
from dsec_schemas.projects import RESOURCES, Resource


def _quota_options(function: F) -> F:
    return together(
        click.option("--sandboxes", metavar="COUNT", help="Sandboxes at once."),
        click.option("--cpu", metavar="CORES", help="The sum of their limits on CPU."),
        click.option("--memory", metavar="SIZE", help="The sum of their limits on memory, such as 64GiB."),
        click.option("--storage", metavar="SIZE", help="The size of its images' layers."),
    )(function)


def _quota(options: dict[str, str | None]) -> dict[str, Any]:
    return {name: None if text.lower() == "none" else text for name, text in options.items() if text is not None}


def _cell(info: ProjectInfo, resource: Resource) -> str:
    def show(amount: float) -> str:
        return ByteSize(amount).human_readable() if resource in ("memory", "storage") else f"{amount:.15g}"

    used, limit = show(getattr(info.used, resource)) if info.used else "?", info.limit.of(resource)
    return used if limit is None else f"{used} / {show(limit)}"


@click.group()
def project() -> None:
    """Manage projects and their quotas. Changes take an admin token."""


@project.command("ls")
@click.argument("name", required=False)
@json_option
def list_projects(name: str | None, as_json: bool) -> None:
    """List a project and those below it, with what each uses of its limits."""
    with dsec.Client() as client:
        projects = client.projects.list(name)
    if as_json:
        print_json([info.model_dump(mode="json") for info in projects])
    else:
        rows = (
            [info.name, info.parent, *(_cell(info, resource) for resource in RESOURCES), ",".join(info.nodes)]
            for info in projects
        )
        print_table([title.upper() for title in ("name", "parent", *RESOURCES, "nodes")], rows)


@project.command("create")
@click.argument("name")
@click.option("--parent", metavar="NAME", help="The project above it.  [default: the token's own]")
@_quota_options
def create_project(name: str, parent: str | None, **quota: str | None) -> None:
    """Make a project. `dsec token create --project NAME` then gives access to it."""
    with dsec.Client() as client:
        client.projects.create(name, parent=parent, **_quota(quota))


@project.command("quota")
@click.argument("name")
@_quota_options
def set_quota(name: str, **quota: str | None) -> None:
    """Change the limits given. `none` lifts one."""
    if not (changes := _quota(quota)):
        raise click.UsageError("give a limit to change; `dsec project ls` shows the present ones")
    with dsec.Client() as client:
        client.projects.set_quota(name, **changes)


@project.command()
@click.argument("name")
@click.argument("node")
def reserve(name: str, node: str) -> None:
    """Keep a node for a project and those below it."""
    with dsec.Client() as client:
        client.projects.reserve(name, node)


@project.command()
@click.argument("node")
def release(node: str) -> None:
    """Take a reserved node back."""
    with dsec.Client() as client:
        client.projects.release(node)


@project.command("rm")
@click.argument("name")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
def remove_project(name: str, yes: bool) -> None:
    """Revoke a project's tokens, stop its sandboxes and drop its images."""
    with dsec.Client() as client:
        client.projects.get(name)
        if not yes:
            click.confirm(f"Remove {name} with its sandboxes and images?", abort=True, err=True)
        client.projects.remove(name)
