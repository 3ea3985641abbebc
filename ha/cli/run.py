"""`ha run`: the agent itself."""

from pathlib import Path

import click


@click.command()
@click.argument("config", required=False, type=click.Path(path_type=Path, readable=False))
def run(config: Path | None) -> None:
    """Run the agent for one node.

    CONFIG is a Patroni YAML file or a directory of them. SIGHUP reads it again; SIGTERM hands
    over, stops PostgreSQL and exits.
    """
    from ha.runtime import main

    main.run(config)
