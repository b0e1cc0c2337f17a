"""Text files that users name on the command line."""

import click

from dsec_schemas.errors import InvalidRequest


def read_text(path: str) -> str:
    """`-` is standard input. Lines end in a bare newline, and a byte order mark is gone."""
    with click.open_file(path, encoding="utf-8-sig") as file:
        try:
            text: str = file.read()
        except UnicodeDecodeError:
            raise InvalidRequest(f"{path} is not UTF-8 text; save it as UTF-8") from None
    return text
