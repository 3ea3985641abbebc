"""What a production stand adds to a node's file: a cluster as people really run it."""

from typing import Any

from lab.stand import DELAY_S

TABLESPACE_DIR = "/var/lib/postgresql/space"
_WAL_DIR = "/var/lib/postgresql/wal"

# A user's own settings are laid over these.
TUNING = {
    "checkpoint_timeout": "30s",
    "max_wal_size": "96MB",
    "min_wal_size": "48MB",
    "wal_keep_size": "16MB",
    "shared_buffers": "16MB",  # less than the tables, so that changed pages reach the disk soon
}
# The workloads and the restore cannot do without these.
ESSENTIALS = {
    "archive_mode": "on",
    # The script ignores the last word. pgBackRest takes no backup unless it finds its name here.
    "archive_command": "/opt/images/archive-push %p pgbackrest",
    "max_prepared_transactions": 32,
}


def node_settings(config: dict[str, Any], delayed: bool) -> dict[str, Any]:
    """To be laid over `config`, the node's file so far."""
    shared = config["bootstrap"]["dcs"]["postgresql"].get("parameters", {})
    recovery = {"restore_command": "/opt/images/archive-get %f %p"}
    settings: dict[str, Any] = {
        "bootstrap": {
            "dcs": {"postgresql": {"parameters": TUNING | shared | ESSENTIALS}},
            "initdb": [*config["bootstrap"]["initdb"], {"waldir": _WAL_DIR}],
        },
        "postgresql": {
            "create_replica_methods": ["pgbackrest", "basebackup"],
            "pgbackrest": {
                "command": "/opt/images/clone-from-backup",
                "keep_data": True,
                "no_params": True,
            },
            "basebackup": {"waldir": _WAL_DIR},
            "recovery_conf": recovery,
            # The node's own file beats /config.
            "parameters": {
                name: value
                for name, value in ESSENTIALS.items()
                if name in config["postgresql"]["parameters"]
            },
        },
    }
    if delayed:
        recovery["recovery_min_apply_delay"] = f"{DELAY_S}s"
        settings["tags"] = dict.fromkeys(("nofailover", "nosync", "noloadbalance"), True)
    return settings
