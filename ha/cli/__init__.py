"""The `ha` command."""

from ha import __version__
from ha.cli.group import lazy_group

main = lazy_group(
    "ha",
    "Keeps a PostgreSQL cluster writable through etcd.",
    __version__,
    {
        "run": "ha.cli.run:run",
        "check": "ha.cli.check:check",
        "salvage": "ha.cli.salvage:salvage",
    },
)
