"""`dsec env`."""

import shlex

import click

from dsec.cli.output import json_option, print_json
from dsec_schemas import gateway, wire
from dsec_schemas.errors import NotFound
from dsec_schemas.home import ACCESS_FILE, Access, home


@click.command()
@click.option("--token", help="Print the settings for this token, such as another project's.")
@json_option
def env(token: str | None, as_json: bool) -> None:
    """Print the local cluster's addresses and credential. `eval "$(dsec env)"` sets them."""
    try:
        access = wire.decode(Access, (home() / ACCESS_FILE).read_bytes())
    except FileNotFoundError:
        raise NotFound(f"there is no cluster in {home()}; `dsec up` starts one") from None
    token = (token or access.token).strip()
    variables = {"DSEC_URL": access.url, "DSEC_TOKEN": token}
    if access.ca:
        variables["DSEC_CA"] = access.ca
    if access.http_url:
        variables |= gateway.variables(access.http_url, token)
    if as_json:
        print_json(variables)
    else:
        click.echo("\n".join(f"export {name}={shlex.quote(value)}" for name, value in variables.items()))
