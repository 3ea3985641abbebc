"""What every command that talks to a cluster shares. Nothing heavy is imported before one runs."""

import json
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, NoReturn, ParamSpec

import click

from ha.cli.output import Exit, Outcome, Refusal, plain, progress
from ha.errors import HaError

if TYPE_CHECKING:
    from ha.cli.connection import Connection

P = ParamSpec("P")

_VARIABLES = ("HA_CONFIG_FILE", "PATRONICTL_CONFIG_FILE")
_FILE = "ha.config_file"


def _remember(ctx: click.Context, _: click.Parameter, path: Path | None) -> None:
    if path is not None:
        ctx.meta[_FILE] = path  # shared by the nested contexts, so the last one given applies


config_option = click.option(
    "--config-file",
    "-c",
    metavar="FILE",
    type=click.Path(path_type=Path, readable=False),
    expose_value=False,
    callback=_remember,
    help=f"A node's or patronictl's YAML. Default: ${' or $'.join(_VARIABLES)}.",
)
yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask for confirmation.")


@dataclass(frozen=True, slots=True)
class Call:
    path: Path | None
    as_json: bool
    needs_etcd: bool = True

    def run(
        self,
        work: "Callable[Concatenate[Connection, P], Awaitable[Outcome]]",
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> NoReturn:
        """Connects, prints what `work` returns, and exits with its code."""
        import asyncio

        from ha.cli.connection import connect

        async def session() -> Exit:
            async with connect(self.path, self.needs_etcd) as connection:
                outcome = await work(connection, *args, **kwargs)
            text = "\n".join(map(plain, outcome.lines))
            click.echo(json.dumps(outcome.data, indent=2) if self.as_json else text)
            return outcome.code

        try:
            with asyncio.Runner() as runner:
                # `Runner.run` would hold back a Ctrl-C that is typed at a prompt.
                raise SystemExit(int(runner.get_loop().run_until_complete(session())))
        except HaError as error:
            progress(*f"Error: {error}".split("\n"))
            if self.as_json:
                click.echo(json.dumps({"error": str(error)}, indent=2))
            raise SystemExit(int(_code_of(error))) from None


def _code_of(error: HaError) -> Exit:
    from ha.config import ConfigError
    from ha.etcd.errors import EtcdError, EtcdRefused
    from ha.tls import TlsError

    if isinstance(error, Refusal):
        return error.code
    if isinstance(error, ConfigError | TlsError):
        return Exit.USAGE
    unknown = isinstance(error, EtcdError) and not isinstance(error, EtcdRefused)
    return Exit.UNKNOWN if unknown else Exit.FAILED


def cluster_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds -c and --json, and passes them on as a `Call`."""

    @config_option
    @click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
    @wraps(command)
    def wrapper(as_json: bool, **options: Any) -> None:
        named = next((Path(os.environ[v]) for v in _VARIABLES if os.environ.get(v)), None)
        command(Call(click.get_current_context().meta.get(_FILE, named), as_json), **options)

    return wrapper
