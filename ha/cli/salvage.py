"""`ha salvage`: what the rewinds of this node took away."""

from pathlib import Path

import click


@click.command()
@click.argument("path", metavar="NODE_YML", type=click.Path(path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every commit.")
@click.option("--all", "everything", is_flag=True, help="List every commit, not the first 20.")
def salvage(path: Path, as_json: bool, everything: bool) -> None:
    """List the transactions in the WAL that was saved before each rewind.

    Exits with 1 if a saved fork cannot be read.
    """
    from ha.cli.forks import show_forks

    show_forks(path, as_json, everything)
