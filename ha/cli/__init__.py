"""The `ha` command."""

from ha import __version__
from ha.cli.group import lazy_group
from ha.cli.options import config_option

main = lazy_group(
    "ha",
    "Keeps a PostgreSQL cluster writable through etcd.",
    __version__,
    {
        "run": "ha.cli.run:run",
        "check": "ha.cli.check:check",
        "list": "ha.cli.reading:list_members",
        "history": "ha.cli.reading:history",
        "salvage": "ha.cli.salvage:salvage",
    },
)
config_option(main)
