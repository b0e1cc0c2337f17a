"""`dsec env`."""

import shlex

import click

from dsec.cli.output import json_option, print_json
from dsec_schemas import wire
from dsec_schemas.errors import NotFound
from dsec_schemas.home import ACCESS_FILE, Access, home


@click.command()
@json_option
def env(as_json: bool) -> None:
    """Print the local cluster's address and credential. `eval "$(dsec env)"` sets them."""
    try:
        access = wire.decode(Access, (home() / ACCESS_FILE).read_bytes())
    except FileNotFoundError:
        raise NotFound(f"there is no cluster in {home()}; `dsec up` starts one") from None
    variables = {"DSEC_URL": access.url, "DSEC_TOKEN": access.token}
    if as_json:
        print_json(variables)
    else:
        click.echo("\n".join(f"export {name}={shlex.quote(value)}" for name, value in variables.items()))
