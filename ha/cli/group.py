"""A command group that imports only the command that is run."""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

import click

from ha.errors import HaError


def lazy_group(name: str, about: str, version: str, commands: Mapping[str, str]) -> click.Group:
    class Lazy(click.Group):
        def list_commands(self, ctx: click.Context) -> list[str]:
            return list(commands)

        def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
            return resolve_name(commands[cmd_name]) if cmd_name in commands else None

        def invoke(self, ctx: click.Context) -> Any:
            try:
                return super().invoke(ctx)
            except HaError as error:
                raise click.ClickException(str(error)) from error

    group = Lazy(name, help=about, context_settings={"help_option_names": ["-h", "--help"]})
    return click.version_option(version)(group)
