"""The `lab` command. Each subcommand imports its libraries only when it runs."""

from ha import __version__
from ha.cli.group import lazy_group

main = lazy_group(
    "lab",
    "Runs PostgreSQL clusters in Docker, breaks them, and measures what clients see.",
    __version__,
    {
        **{name: f"lab.cli.cluster:{name}" for name in ("up", "down", "status", "psql", "logs")},
        **{name: f"lab.cli.faults:{name}" for name in ("fault", "heal")},
        **{
            name: f"lab.cli.runs:{name}"
            for name in ("experiment", "chaos", "compare", "bench", "field", "report")
        },
        "simulate": "lab.simulator.command:simulate",
        "build": "lab.cli.cluster:build",
    },
)
