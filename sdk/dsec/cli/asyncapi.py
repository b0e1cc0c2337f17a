"""`dsec asyncapi`."""

from importlib import metadata

import click

from dsec.cli.output import print_json
from dsec_schemas.asyncapi import document


@click.command()
def asyncapi() -> None:
    """Print the subjects and messages of the bus as an AsyncAPI 3.0 document. It needs no cluster."""
    print_json(document(metadata.version("dsec-platform")))
