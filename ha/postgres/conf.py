"""Writes PostgreSQL's configuration files in the layout that Patroni uses and expects."""

import logging
import re
import stat
import threading
from dataclasses import dataclass

from ha.config.model import PostgresConfig
from ha.core.settings import UNREPLICATED_COMMITS
from ha.postgres.confsyntax import parse_line, quote, read_settings, render
from ha.postgres.files import exists, make_directory, read_file, write_file
from ha.postgres.programs import PostgresError, reporting

log = logging.getLogger(__name__)

MAIN = "postgresql.conf"
BASE = "postgresql.base.conf"
AUTO = "postgresql.auto.conf"

RECOVERY_SETTING = re.compile(
    r"primary_conninfo|primary_slot_name|restore_command|recovery_min_apply_delay|"
    r"recovery_target\w*|recovery_end_command|archive_cleanup_command|"
    r"(promote_)?trigger_file|standby_mode"
)
# With one of these a standby could promote itself, or stop following.
_ENDS_RECOVERY = re.compile(r"recovery_target\w*|(promote_)?trigger_file|standby_mode")
RECOVERY_TARGETS = tuple(
    f"recovery_target{kind}" for kind in ("", "_lsn", "_name", "_time", "_xid")
)
_STANDBY_NAMES = "synchronous_standby_names"
_HEADER = "# Written by ha, which overwrites any change made here.\n"
_NO_RESTORE = "# For now, nothing is restored from the archive"
# No session starts without this library, unless its client unsets the parameter, as agents do.
_GATE = "ha admits no client until a standby has all the WAL of this node"
_lock = threading.Lock()


@dataclass(frozen=True, slots=True)
class Replication:
    primary_conninfo: str = ""
    slot: str = ""
    restore: bool = True  # False: no restore_command
    standby_names: str | None = None  # None: whatever the user configured
    gated: bool = False
    never_restore: tuple[str, ...] = ()  # shell patterns of file names
    delay: bool = True  # False: no recovery_min_apply_delay


def write_configuration(pg: PostgresConfig, replication: Replication) -> bool:
    """Returns whether PostgreSQL has something new to read. Touches only files that differ."""
    with _lock, reporting(f"write the configuration in {pg.config_dir}"):
        changed = _supply_missing(pg)
        changed |= write_file(pg.config_dir / MAIN, _main_file(pg, replication), vital=True)
        changed |= _strip_overrides(pg, synchronous=replication.standby_names is not None)
        for name, lines in _access_files(pg).items():
            if lines:
                text = _HEADER + "".join(f"{line}\n" for line in lines)
                changed |= write_file(pg.config_dir / name, text, vital=True)
        _back_up(pg)
        _share_like_the_data(pg)
    return changed


def read_replication(pg: PostgresConfig) -> Replication:
    """What the files say, includes and ALTER SYSTEM counted, whoever wrote them."""
    with _lock, reporting(f"read the configuration in {pg.config_dir}"):
        found = settings_in_files(pg)
        declared_off = _NO_RESTORE in (read_file(pg.config_dir / MAIN) or "")
    withheld = declared_off or bool(_configured(pg).get("restore_command"))
    return Replication(
        primary_conninfo=found.get("primary_conninfo", ""),
        slot=found.get("primary_slot_name", ""),
        restore=bool(found.get("restore_command")) or not withheld,
        standby_names=found.get(_STANDBY_NAMES),
        gated=found.get("local_preload_libraries") == _GATE,
    )


def settings_in_files(pg: PostgresConfig) -> dict[str, str]:
    return read_settings(pg.config_dir / MAIN) | read_settings(pg.data_dir / AUTO)


def has_replay_delay(pg: PostgresConfig) -> bool:
    return bool(re.search("[1-9]", _configured(pg).get("recovery_min_apply_delay", "")))


def restore_command(pg: PostgresConfig) -> str:
    return _configured(pg).get("restore_command", "")


def _configured(pg: PostgresConfig) -> dict[str, str]:
    pairs = (*sorted(pg.parameters.items()), *sorted(pg.recovery_conf.items()))
    return {name.lower(): value for name, value in pairs if not _ENDS_RECOVERY.fullmatch(name)}


def _main_file(pg: PostgresConfig, replication: Replication) -> str:
    settings = _configured(pg)
    settings.setdefault("hba_file", str(pg.config_dir / "pg_hba.conf"))
    settings.setdefault("ident_file", str(pg.config_dir / "pg_ident.conf"))
    settings.setdefault("restore_command", "")
    settings |= _overruled(pg)
    settings |= {
        # The postmaster's own restart would show commits that still await a standby.
        "restart_after_crash": "off",
        "recovery_target_timeline": "latest",
        "primary_conninfo": replication.primary_conninfo,
        "primary_slot_name": replication.slot,
    }
    if replication.standby_names is not None:
        settings[_STANDBY_NAMES] = replication.standby_names
    if not replication.restore:
        settings["restore_command"] = ""
    elif replication.never_restore:
        refusal = f"case %f in {'|'.join(replication.never_restore)}) exit 1;; esac"
        settings["restore_command"] = f"{refusal}; {settings['restore_command']}"
    if not replication.delay:
        settings["recovery_min_apply_delay"] = "0"
    if replication.gated:
        settings["local_preload_libraries"] = _GATE
    # Above the include, so that any setting of the user's wins. The default of 5 s is how long
    # a standby would stay away from a new primary after one refused attempt.
    hurried = replication.primary_conninfo and not settings["restore_command"]
    defaults = {"wal_retrieve_retry_interval": "100ms"} if hurried else {}
    return (
        _HEADER
        + ("" if replication.restore else f"{_NO_RESTORE}.\n")
        + render(defaults)
        + f"include {quote(str(pg.custom_conf or BASE))}\n\n"
        + render(settings)
    )


def _overruled(pg: PostgresConfig) -> dict[str, str]:
    """The base file travels with every copy, and may tell of another host or of an old restore."""
    safe = dict.fromkeys(RECOVERY_TARGETS, "") | {"data_directory": str(pg.data_dir)}
    try:
        found = read_settings(pg.config_dir / (pg.custom_conf or BASE)) | _configured(pg)
    except (OSError, PostgresError):  # it may hold any of them
        return safe
    # Only where needed: 16 has no trigger file, and a blank target clashes with a later one.
    safe["promote_trigger_file"] = ""
    return {name: value for name, value in safe.items() if found.get(name)}


def _access_files(pg: PostgresConfig) -> dict[str, tuple[str, ...]]:
    """pg_hba.conf and pg_ident.conf with their lines, unless the user keeps them elsewhere."""
    files = (("hba_file", "pg_hba.conf", pg.pg_hba), ("ident_file", "pg_ident.conf", pg.pg_ident))
    return {
        name: lines
        for setting, name, lines in files
        if pg.parameters.get(setting) in (None, str(pg.config_dir / name))
    }


def _users_files(pg: PostgresConfig) -> list[str]:
    """The files whose contents are the user's, and that the server cannot start without."""
    access = [name for name, lines in _access_files(pg).items() if not lines]
    return access if pg.custom_conf else [BASE, *access]


def _supply_missing(pg: PostgresConfig) -> bool:
    """The first postgresql.conf becomes the base file; after a clone, backups fill the gaps."""
    missing = [name for name in _users_files(pg) if not exists(pg.config_dir / name)]
    for name in missing:
        sources = [pg.data_dir / f"{name}.backup", pg.data_dir / name]
        if name == BASE:
            sources = [pg.config_dir / MAIN, *sources, pg.data_dir / MAIN]
        texts = (text for text in map(read_file, sources) if text is not None)
        original = next((text for text in texts if name != BASE or not _generated(text)), "")
        make_directory(pg.config_dir)
        write_file(pg.config_dir / name, original, vital=True)
    return bool(missing)


def _generated(text: str) -> bool:
    settings = filter(None, map(parse_line, text.split("\n")))
    includes_base = any(name == "include" and value.endswith(BASE) for name, value in settings)
    return includes_base or text.startswith(_HEADER)


def _strip_overrides(pg: PostgresConfig, synchronous: bool) -> bool:
    """ALTER SYSTEM and restore tools write to a file that beats ours."""
    kept, dropped = [], []
    for line in (read_file(pg.data_dir / AUTO) or "").split("\n"):
        name, value = parse_line(line) or ("", "")
        managed = name in (_STANDBY_NAMES, "restart_after_crash")
        weakens = name == "synchronous_commit" and value.lower() in UNREPLICATED_COMMITS
        if managed or RECOVERY_SETTING.fullmatch(name) or (synchronous and weakens):
            dropped.append(name)
        else:
            kept.append(line)
    if not dropped:
        return False
    log.warning("removing %s from %s: the agent manages that", ", ".join(dropped), AUTO)
    return write_file(pg.data_dir / AUTO, "\n".join(kept), vital=True)


def _back_up(pg: PostgresConfig) -> None:
    """Copies inside the data directory travel with clones and backups."""
    for name in _users_files(pg):
        try:
            write_file(pg.data_dir / f"{name}.backup", read_file(pg.config_dir / name) or "")
        except OSError as error:
            log.warning("cannot back up %s: %s", name, error)


def _share_like_the_data(pg: PostgresConfig) -> None:
    """Where the group may read the data, a backup made through it must include these files too."""
    if stat.S_IMODE(pg.data_dir.stat().st_mode) == 0o750:
        for path in (*pg.data_dir.glob("*.conf"), *pg.data_dir.glob("*.conf.backup")):
            if not path.is_symlink() and stat.S_IMODE(path.stat().st_mode) == 0o600:
                path.chmod(0o640)
