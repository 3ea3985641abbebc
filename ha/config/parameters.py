"""PostgreSQL's parameters: which may be set where, and what applies when none is."""

import re
from collections.abc import Mapping

from ha.config import values
from ha.config.reader import Field, Invalid, Reader, ignored, refused


def _switch(field: Field) -> str:
    return "on" if values.boolean(field) else "off"


def _always_on(field: Field) -> str:
    if not values.boolean(field):
        raise Invalid("must be on")
    return "on"


def _at_least(low: int) -> Reader:
    return lambda field: str(values.integer(low)(field))


def _wal_level(field: Field) -> str:
    level = values.choice("replica", "logical", "hot_standby")(field)
    return "logical" if level == "logical" else "replica"


def _wal_keep_size(field: Field) -> str:
    megabytes = values.integer(16, units=values.MEGABYTES)(field)
    respelled = field.report.as_meant and field.path in field.report.corrections
    return field.node.text if isinstance(field.value, str) and not respelled else f"{megabytes}MB"


# Every member must agree on these, so only /config sets them: name -> (default, reader).
_CLUSTER_WIDE: Mapping[str, tuple[str, Reader]] = {
    "wal_level": ("replica", _wal_level),
    "hot_standby": ("on", _always_on),
    "max_connections": ("100", _at_least(25)),
    "max_wal_senders": ("10", _at_least(3)),
    "max_prepared_transactions": ("0", _at_least(0)),
    "max_locks_per_transaction": ("64", _at_least(32)),
    "track_commit_timestamp": ("off", _switch),
    "max_replication_slots": ("10", _at_least(4)),
    "max_worker_processes": ("8", _at_least(2)),
    "wal_log_hints": ("on", _switch),
    "wal_keep_size": ("128MB", _wal_keep_size),
}
DERIVED = {
    "listen_addresses": "postgresql.listen",
    "port": "postgresql.listen",
    "cluster_name": "scope",
}
DEFAULTS = {name: default for name, (default, _) in _CLUSTER_WIDE.items()}
COMMAND_LINE_PARAMETERS = (*DERIVED, *(n for n in _CLUSTER_WIDE if n != "wal_keep_size"))

_OWNED = dict.fromkeys(
    ("primary_conninfo", "primary_slot_name", "standby_mode"), ignored("the agent sets it")
)
_STANDBY = (
    "restore_command",
    "archive_cleanup_command",
    "recovery_end_command",
    "recovery_min_apply_delay",
)
_TARGETS = tuple(
    f"recovery_target{suffix}"
    for suffix in ("", "_action", "_inclusive", "_lsn", "_name", "_time", "_timeline", "_xid")
)
_NOT_PARAMETERS: Mapping[str, Reader] = {
    **_OWNED,
    **{name: ignored(f"it comes from {source}") for name, source in DERIVED.items()},
    **dict.fromkeys(_STANDBY, ignored("it belongs under postgresql.recovery_conf")),
    **dict.fromkeys(_TARGETS, ignored("it belongs in a bootstrap method's recovery_conf")),
    **dict.fromkeys(
        ("include", "include_dir", "include_if_exists"),
        ignored("not a parameter; put it in postgresql.base.conf or custom_conf"),
    ),
}
_NAME = re.compile(r"[a-z_][a-z0-9_]*(\.[a-z_][a-z0-9_]*)?", re.ASCII | re.IGNORECASE)


def _setting(field: Field) -> str:
    if isinstance(field.value, bool):
        return _switch(field)
    typed = values.text(field)
    # YAML allows 10_000 and PostgreSQL does not.
    return typed if isinstance(field.value, str) else typed.replace("_", "")


def _parameters(field: Field, special: Mapping[str, Reader]) -> dict[str, str | None]:
    """Names in lower case. None stands for a null, which unsets a value from /config."""
    found: dict[str, str | None] = {}
    for typed, child in field.entries().items():
        name = typed.lower()
        reader = special.get(name) or _NOT_PARAMETERS.get(name)
        if not _NAME.fullmatch(typed):
            reader = refused("is not a parameter name")
        elif name in found:
            child.say("is set twice, in different case; the last one applies")
        if child.value is None and reader is None:
            found[name] = None
        elif child.value is not None and (value := child.read(reader or _setting)) is not None:
            found[name] = value
    return found


def local_parameters(field: Field) -> dict[str, str | None]:
    reason = ignored("all members share it, so only /config (or bootstrap.dcs) sets it")
    return _parameters(field, dict.fromkeys((*_CLUSTER_WIDE, "wal_keep_segments"), reason))


def shared_parameters(field: Field) -> dict[str, str | None]:
    readers = {name: reader for name, (_, reader) in _CLUSTER_WIDE.items()}
    found = _parameters(field, readers | {"wal_keep_segments": _at_least(1)})
    if segments := found.pop("wal_keep_segments", None):
        size = found.setdefault("wal_keep_size", f"{min(int(segments) * 16, values.INT_MAX)}MB")
        field["wal_keep_segments"].say(f"replaced by wal_keep_size, which is {size}")
    return found


def _latest_timeline(field: Field) -> None:
    if field.value != "latest":
        field.say("ignored: a standby follows the latest timeline")


def standby_recovery(field: Field) -> dict[str, str]:
    targets = dict.fromkeys(_TARGETS, ignored("a standby never stops at a target"))
    targets["recovery_target_timeline"] = _latest_timeline
    return field.section({**dict.fromkeys(_STANDBY, _setting), **targets, **_OWNED})


def bootstrap_recovery(field: Field) -> dict[str, str]:
    return field.section({**dict.fromkeys(_STANDBY + _TARGETS, _setting), **_OWNED})
