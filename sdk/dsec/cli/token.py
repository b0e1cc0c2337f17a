"""`dsec token`."""

import time
from typing import get_args

import click

import dsec
from dsec.cli.output import json_option, print_json, print_table
from dsec_schemas.projects import Role


@click.group()
def token() -> None:
    """Issue, list and revoke tokens. This takes an admin token."""


@token.command("create")
@click.option(
    "--role",
    type=click.Choice(get_args(Role), case_sensitive=False),
    default="run",
    show_default=True,
    help="Its role.",
)
@click.option("--project", metavar="NAME", help="Its project.  [default: the caller's own]")
@click.option("--name", default="", help="A note on what it is for.")
@click.option("--lifetime", type=float, metavar="SECONDS", help="Let it expire.")
@json_option
def create_token(role: Role, project: str | None, name: str, lifetime: float | None, as_json: bool) -> None:
    """Print a new token, for DSEC_TOKEN. It is not shown again."""
    with dsec.Client() as client:
        new = client.tokens.create(role, project=project, name=name, lifetime=lifetime)
    if as_json:
        print_json(new.model_dump(mode="json"))
    else:
        click.echo(new.token)


@token.command("ls")
@click.option("--project", metavar="NAME", help="Only this project and those below it.")
@json_option
def list_tokens(project: str | None, as_json: bool) -> None:
    """List the valid tokens, without their secrets."""
    with dsec.Client() as client:
        tokens = client.tokens.list(project)
    if as_json:
        print_json([item.model_dump(mode="json") for item in tokens])
    else:
        print_table(
            ["ID", "PROJECT", "ROLE", "CREATED BY", "EXPIRES", "NAME"],
            ([item.id, item.project, item.role, item.created_by, _date(item.expires_at), item.name] for item in tokens),
        )


def _date(moment: float | None) -> str | None:
    return None if moment is None else time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))


@token.command()
@click.argument("tokens", nargs=-1, required=True, metavar="ID...")
def revoke(tokens: tuple[str, ...]) -> None:
    """End tokens, named by id or by secret, and cut their connections."""
    with dsec.Client() as client:
        for item in tokens:
            client.tokens.revoke(item)
