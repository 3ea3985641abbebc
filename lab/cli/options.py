"""Options that several commands share."""

import functools
import signal
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from lab.stand import AGENTS, PROFILES, Stand

Command = Callable[..., None]

name_option = click.option(
    "--name", default="lab", envvar="LAB_NAME", show_default=True, help="Which lab."
)
runs_option = click.option(
    "--runs",
    type=click.Path(file_okay=False, path_type=Path),
    default="runs",
    show_default=True,
    help="Where runs are saved.",
)
results_option = click.option(
    "--results",
    type=click.Path(file_okay=False, path_type=Path),
    default="results",
    show_default=True,
    help="Where the generated pages go.",
)

_STAND_OPTIONS = [
    click.option("--agent", type=click.Choice(AGENTS), default="ha", show_default=True),
    click.option(
        "--profile", type=click.Choice(list(PROFILES)), default="default", show_default=True
    ),
    click.option("--nodes", type=click.IntRange(2, 7), default=3, show_default=True),
    click.option("--postgres", type=click.IntRange(15, 18), default=17, show_default=True),
    click.option("--patroni-version", "patroni", default=Stand.patroni, show_default=True),
    click.option("--ha-nodes", default=1, type=click.IntRange(1, 6), help="Of a mixed cluster."),
    click.option("--leader", default="", help="The node that leads when a run begins."),
    click.option(
        "--config",
        multiple=True,
        type=click.Path(exists=True, path_type=Path),
        help="Your patroni.yml, or the output of `patronictl show-config`. Give each once.",
    ),
    click.option("--etcd-apart/--etcd-on-nodes", default=True, help="Where etcd runs."),
    click.option("--tls", is_flag=True, help="TLS and passwords on every connection."),
    click.option("--small-disk", is_flag=True, help="Small volumes, for the fault full-disk."),
    click.option("--fake-clock", is_flag=True, help="libfaketime, for the fault clock-step."),
    click.option("--scale", type=click.IntRange(1, 200), default=5, help="Of pgbench's tables."),
    click.option(
        "--power-cuts",
        is_flag=True,
        help="Power cuts drop unsynced data. Uses short-lived containers with CAP_SYS_ADMIN.",
    ),
    click.option("--ha-from", default="", metavar="COMMIT_OR_WHEEL", help="Another build of ha."),
    click.option(
        "--ha-from-nodes",
        type=click.IntRange(0, 8),
        default=0,
        help="How many nodes run that build, from the first.  [default: all]",
    ),
]
_STAND_FIELDS = (
    *("agent", "profile", "nodes", "postgres", "patroni", "ha_nodes", "leader"),
    *("etcd_apart", "tls", "small_disk", "fake_clock", "scale"),
    *("production", "power_cuts", "ha_from", "ha_from_nodes"),
)


def with_config(stand: Stand, paths: Sequence[Path]) -> Stand:
    if not paths:
        return stand
    from lab.user_config import adapt

    adapted, changes = adapt(stand, paths)
    for sentence in changes:
        click.echo(sentence, err=True)
    return adapted


def stand_options(command: Command, production: bool = False) -> Command:
    """Gives the command one argument, `stand`, for all the options that describe a cluster."""

    @functools.wraps(command)
    def with_stand(**options: Any) -> None:
        stand = Stand(**{name: options.pop(name) for name in _STAND_FIELDS})
        command(stand=with_config(stand, options.pop("config")), **options)

    decorated: Command = click.option(
        "--production/--no-production",
        default=production,
        show_default=True,
        help="A WAL archive, backups, a tablespace and a delayed standby.",
    )(with_stand)
    for option in reversed(_STAND_OPTIONS):
        decorated = option(decorated)
    return decorated


def production_stand_options(command: Command) -> Command:
    """`stand_options`, with `--production` on unless the user says otherwise."""
    return stand_options(command, production=True)


def clean_up_on_signals() -> None:
    """The first signal unwinds the stack like Ctrl-C; later ones must not cut clean-up short."""
    endings = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

    def unwind(number: int, frame: object) -> None:
        for ending in endings:
            signal.signal(ending, signal.SIG_IGN)
        raise KeyboardInterrupt

    for ending in endings:
        signal.signal(ending, unwind)
