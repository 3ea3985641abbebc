"""The commands that only read. They work on a cluster of Patroni members too."""

import click

from ha.cli.options import Call, cluster_options


@click.command("list")
@cluster_options
def list_members(call: Call) -> None:
    """Show the members, their roles, positions and lags.

    Exits 0 if a leader runs and every standby streams, 4 if a standby does not, 1 if no leader
    answers as a primary, and 3 if etcd cannot be read.
    """
    from ha.cli.listing import show_members

    call.run(show_members)


@click.command()
@cluster_options
def history(call: Call) -> None:
    """Show where each timeline ended, and who led next."""
    from ha.cli.listing import show_history

    call.run(show_history)
