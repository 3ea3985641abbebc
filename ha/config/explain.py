"""What `ha check` shows: each value in force with its origin, and what this host lacks."""

import os
import re
import shlex
import shutil
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from typing import Any

from ha.config import parameters, postgres
from ha.config.bootstrap import ADDED_ORIGIN, DCS_KEY
from ha.config.dynamic import ALIASES, by_key, read_tree
from ha.config.loader import DEFAULT_NAMESPACE, LocalConfig
from ha.config.model import Config, PermanentSlot
from ha.config.reader import Source

MASK = "********"

_SECRET_KEY = re.compile(
    r"(?i)(pass(word|wd|phrase)|[._-]pass|secret|token|authorization|cookie|[_-]key|conninfo)$"
)
# In a command or a connection string, everything after the first hint of a secret goes.
_SECRET_TEXT = re.compile(r"(?is)((?:pass|secret|token|key|pwd)[\w-]*[=: ]|://[^/:@ ]*:(?=.*@)).+")
_RULES = ("pg_hba", "pg_ident")
_COMMANDS = re.compile(r".*\.(command|callbacks\.\w+|pre_promote|before_stop|post_(init|boot.*))")


def _shown(key: str, value: Any) -> Any:
    """JSON data without secrets."""
    if _SECRET_KEY.search(key):
        return MASK
    if isinstance(value, tuple) and not key.endswith(_RULES):
        words = [str(item) for item in value]
        value = shlex.join(words) if _COMMANDS.fullmatch(key) else ", ".join(words)
    if isinstance(value, tuple):
        return [_shown(key, item) for item in value]
    if isinstance(value, bool | int | float):
        return value
    if isinstance(value, PermanentSlot):
        return "physical"  # a logical slot is shown key by key
    text = str(value.value if isinstance(value, Enum) else value)
    return _SECRET_TEXT.sub(rf"\1{MASK}", text)


def _from_bootstrap(local: LocalConfig) -> dict[str, Source]:
    """The cluster-wide values that no local key replaces, under their names in `/config`."""
    _, report = read_tree(local.first_revision(), as_meant=True)
    found = {}
    for key, source in report.sources.items():
        name, _, _ = key.removeprefix("postgresql.").partition(".")
        if key.startswith("postgresql.") and name != "parameters" and name in local.postgresql:
            continue
        origin = source.origin if source.origin == ADDED_ORIGIN else f"{DCS_KEY}, {source.origin}"
        found[key] = Source(key, source.value, origin)
    return found


def _defaults(config: Config) -> dict[str, Any]:
    server = config.postgres
    plain = ("connect_address", "config_dir", "pgpass", "database", "use_pg_rewind", "use_slots")
    return {
        "namespace": DEFAULT_NAMESPACE,
        "restapi.connect_address": config.rest.connect_address,
        "restapi.verify_client": config.rest.verify_client,
        "log.level": config.log.level,
        "watchdog.mode": config.watchdog.mode,
        **{f"postgresql.{name}": getattr(server, name) for name in plain},
        **{
            f"postgresql.authentication.{user}.username": getattr(server, user).username
            for user in postgres.USERS
        },
    }


def _in_force(config: Config) -> dict[str, Any]:
    """The values that may differ from what was typed, having been clamped or converted."""
    return {
        **by_key(config.settings),
        **{f"postgresql.parameters.{k}": v for k, v in config.postgres.parameters.items()},
    }


def explain(local: LocalConfig) -> list[Source]:
    """Every value of a node in a new cluster, sorted by key, with secrets masked."""
    config = local.resolve(None)
    typed = {**_from_bootstrap(local), **local.sources}
    origins = {key.lower(): source.origin for key, source in typed.items()}
    prefix = "postgresql.parameters."
    stand_ins = {
        **{new: old for old, new in ALIASES.items()},
        **{prefix + name: key for name, key in parameters.DERIVED.items()},
        prefix + "wal_keep_size": prefix + "wal_keep_segments",
    }
    rows = {key: (value, "default") for key, value in _defaults(config).items()}
    for key, source in typed.items():
        if not key.startswith(prefix) and key not in (*ALIASES, "ignore_slots"):
            rows[key] = (source.value, source.origin)
    for key, value in _in_force(config).items():
        rows[key] = (value, origins.get(key) or origins.get(stand_ins.get(key, ""), "default"))
    ordered = sorted(rows.items(), key=lambda row: ("." in row[0], row[0]))
    return [Source(key, _shown(key, value), origin) for key, (value, origin) in ordered]


def missing_on_host(local: LocalConfig) -> Iterator[str]:
    """Programs and files that the configuration names and this user cannot use here."""
    server = local.resolve(None).postgres
    programs = (server.bin_names.get(name, name) for name in postgres.PROGRAMS)
    if absent := [p for p in programs if not shutil.which(p, path=server.bin_dir)]:
        yield f"postgresql.bin_dir: {', '.join(absent)} not found in {server.bin_dir or 'PATH'}"
    for key, source in {**_from_bootstrap(local), **local.sources}.items():
        where = f"{source.origin}: {key}"
        if _COMMANDS.fullmatch(key) and isinstance(source.value, tuple):
            if not shutil.which(source.value[0]):
                yield f"{where}: program {_shown(key, source.value[0])} not found"
        elif _is_file(key, source.value) and not os.access(source.value, os.R_OK):
            yield f"{where}: {source.value} is missing or unreadable"


def _is_file(key: str, value: Any) -> bool:
    if isinstance(value, Path):
        return key.endswith(("cert", "key", "file", "custom_conf"))
    return key.endswith((".sslcert", ".sslkey", ".sslrootcert", ".sslcrl")) and value != "system"
