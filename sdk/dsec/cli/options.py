"""Options that several commands share. Each is named as the SDK's argument, and the SDK checks its value."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])


def together(*options: Callable[[F], F]) -> Callable[[F], F]:
    def apply(function: F) -> F:
        for option in reversed(options):
            function = option(function)
        return function

    return apply


def given(options: dict[str, Any]) -> dict[str, Any]:
    """Only what the user set, so that the defaults are the SDK's."""
    return {name: value for name, value in options.items() if value not in (None, (), {}) and value is not False}


def _pairs(_context: click.Context, option: click.Parameter, items: tuple[str, ...]) -> dict[str, str]:
    pairs = {}
    for item in items:
        name, equals, value = item.partition("=")
        if not equals:
            if option.name != "env":
                raise click.BadParameter(f"{item!r} is not NAME=VALUE")
            if name not in os.environ:
                raise click.BadParameter(f"{name} is not set here; write {name}=VALUE")
            value = os.environ[name]
        pairs[name] = value
    return pairs


def label_option(meaning: str) -> Callable[[F], F]:
    return click.option("--label", "labels", multiple=True, callback=_pairs, metavar="NAME=VALUE", help=meaning)


env_option = click.option(
    "--env", "-e", multiple=True, callback=_pairs, metavar="NAME[=VALUE]", help="Set or pass on a variable."
)


def context_options(function: F) -> F:
    """What a command runs in."""
    return together(
        env_option,
        click.option("--user", "-u", metavar="USER[:GROUP]", help="Run as this user."),
        click.option("--cwd", "-w", metavar="PATH", help="The working directory."),
        click.option("--login", is_flag=True, help="Run through a login shell."),
    )(function)


def sandbox_options(function: F) -> F:
    """What a new sandbox is to be."""
    return together(
        click.option("--layer", "-l", "layers", multiple=True, metavar="NAME", help="A layer; later ones lie on top."),
        click.option("--cpu", type=float, metavar="CORES", help="The limit on CPU."),
        click.option("--memory", "-m", metavar="SIZE", help="The limit on memory, such as 512MiB."),
        click.option("--disk", metavar="SIZE", help="The limit on written files."),
        click.option("--pids", type=int, help="The limit on processes and threads."),
        click.option("--network", multiple=True, metavar="RULE", help="Allow a service, domain or address."),
        click.option("--idle-timeout", type=float, metavar="SECONDS", help="Stop after this long unused."),
        click.option("--over-quota", type=click.Choice(["queue", "raise"]), help="Wait for room, or fail at once."),
        click.option("--entrypoint", is_flag=True, help="Start the image's ENTRYPOINT and CMD."),
        click.option("--job", metavar="NAME", help="The job that it belongs to."),
        label_option("A label."),
        context_options,
    )(function)
