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
        "why": "ha.cli.reading:why",
        "doctor": "ha.cli.reading:doctor",
        "history": "ha.cli.reading:history",
        "switchover": "ha.cli.changing:switchover",
        "failover": "ha.cli.changing:failover",
        "config": "ha.cli.changing:config",
        "restart": "ha.cli.changing:restart",
        "reload": "ha.cli.changing:reload",
        "reinit": "ha.cli.changing:reinit",
        "pause": "ha.cli.changing:pause",
        "resume": "ha.cli.changing:resume",
        "cancel": "ha.cli.changing:cancel",
        "member": "ha.cli.changing:member",
        "archive": "ha.cli.changing:archive",
        "salvage": "ha.cli.salvage:salvage",
    },
)
config_option(main)
