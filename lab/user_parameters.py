"""Fits a user's PostgreSQL parameters to the lab's containers.

Only numbers, switches and choices pass freely. Text may hold a path, a host or a secret, so it
passes only where this module knows its shape.
"""

import re
from collections.abc import Mapping
from importlib.resources import files

from ha.config import values
from ha.config.reader import Field, Invalid, Report
from ha.config.tree import tree_of
from lab.stand import Stand

_BYTES = {"B": 1, "kB": 2**10, "8kB": 2**13, "MB": 2**20, "GB": 2**30, "TB": 2**40}
_MICROSECONDS = {"us": 1} | {unit: round(size * 1e6) for unit, size in values.SECONDS.items()}

# For a container with 1 GB of memory and 256 MB of /dev/shm.
_CAPS = {
    "shared_buffers": "256MB",
    "wal_buffers": "16MB",
    "work_mem": "16MB",
    "temp_buffers": "16MB",
    "maintenance_work_mem": "64MB",
    "autovacuum_work_mem": "64MB",
    "logical_decoding_work_mem": "64MB",
    "min_dynamic_shared_memory": "16MB",
    "max_stack_depth": "4MB",
    "track_activity_query_size": "16kB",
    "max_connections": "200",
    "max_prepared_transactions": "200",
    "max_locks_per_transaction": "256",
    "max_pred_locks_per_transaction": "128",
    "max_worker_processes": "32",
    "max_wal_senders": "32",
    "max_replication_slots": "64",
    "autovacuum_max_workers": "8",
    "autovacuum_worker_slots": "16",
    "pg_stat_statements.max": "10000",
    # Together they stay below the lowest max_connections.
    "reserved_connections": "10",
    "superuser_reserved_connections": "10",
}
_OTHER_BUFFERS_CAP = "8MB"
_SMALL_DISK_CAPS = {"wal_keep_size": "64MB"}
_FLOORS = {"min_wal_size": "32MB", "max_wal_size": "32MB"}  # two segments

_LIBRARIES = re.compile(
    "amcheck|auth_delay|auto_explain|bloom|btree_gin|btree_gist|citext|dblink|hstore|ltree"
    "|pageinspect|pg_buffercache|pg_prewarm|pg_stat_statements|pg_trgm|pg_visibility"
    "|pg_walinspect|pgcrypto|pgoutput|pgstattuple|plpgsql|postgres_fdw|test_decoding"
)
_TEXTS = {
    "datestyle": r"iso(, *(mdy|dmy|ymd))?",
    "default_text_search_config": r"pg_catalog\.[a-z]+",
    "log_connections": r"on|off|true|false|all",
    "log_destination": r"stderr",
    "log_line_prefix": r".*",
    **dict.fromkeys(("timezone", "log_timezone"), r"(Etc/)?UTC"),
    **dict.fromkeys(("lc_messages", "lc_monetary", "lc_numeric", "lc_time"), r"(?-i:C|C\.UTF-8)"),
}
_LEFT_OUT = {
    r"archive_(command|library)": "the lab has no archive",
    r"ssl.*": "the lab brings its own TLS, with --tls",
    r"logging_collector|log_(destination|directory|file.*|checkpoints)|syslog_.*": (
        "the lab collects the log itself"
    ),
    r"lc_.*": "the lab has only the locales C and C.UTF-8",
    r"(log_)?timezone": "the lab runs in UTC",
    r"huge_page.*": "the containers have no huge pages",
    r"unix_socket_.*|bonjour.*|.*_(file|directory|path)": "the lab has its own paths and addresses",
    r"password_encryption": "the lab's users have SCRAM passwords",
    r"synchronous_standby_names|synchronized_standby_slots": "it names your nodes, not the lab's",
    r"(default_)?transaction_read_only": "the lab has to write",
}


def fit(parameters: Mapping[str, str], stand: Stand, changes: list[str]) -> dict[str, str]:
    """The parameters that the lab can use. Adds a sentence to `changes` for each change."""
    known = _definitions(stand.postgres)
    fitted = {}
    for name, value in parameters.items():
        try:
            fitted[name] = _fit_one(name, value, known.get(name), stand, changes)
        except Invalid as reason:
            changes.append(f"Left out the parameter {name}: {reason}.")
    return fitted


def _definitions(version: int) -> dict[str, list[str]]:
    lines = files("lab").joinpath("postgres_parameters.txt").read_text().splitlines()
    rows = (line.split() for line in lines if not line.startswith("#"))
    return {name: rest for name, versions, *rest in rows if str(version) in versions.split(",")}


def _fit_one(
    name: str, value: str, definition: list[str] | None, stand: Stand, changes: list[str]
) -> str:
    if definition is None and "." in name:
        raise Invalid("no library in the lab reads it")
    if definition is None:
        raise Invalid(f"PostgreSQL {stand.postgres} has no such parameter")
    if name.endswith("_preload_libraries"):
        return _libraries(name, value, changes)
    if name in _TEXTS and re.fullmatch(_TEXTS[name], value, re.IGNORECASE):
        return value
    if name == "archive_command" and value:
        # Without a command, archive_mode would keep every WAL file.
        changes.append("Replaced archive_command with one that does nothing.")
        return "true"
    for pattern, reason in _LEFT_OUT.items():
        if re.fullmatch(pattern, name):
            raise Invalid(reason)
    if stand.small_disk and name in _FLOORS:
        raise Invalid("the lab sizes the WAL for its small disk")
    if (name, value.lower()) == ("io_method", "io_uring"):
        raise Invalid("Docker forbids io_uring")
    kind, *details = definition
    if kind == "text":
        raise Invalid("it may name something that the lab lacks")
    if kind == "number":
        return _number(name, value, details, stand, changes)
    return _choice(value, details[0].split(",") if details else ["on", "off"])


def _field(value: str) -> Field:
    return Field(tree_of(value, ""), Report())


def _choice(value: str, choices: list[str]) -> str:
    if value.lower().replace(" ", "_") in choices:
        return value.lower()
    try:
        switch = "on" if values.boolean(_field(value)) else "off"
    except Invalid:
        switch = ""
    if switch not in choices:
        raise Invalid(f"expected one of {', '.join(choices)}")
    return switch


def _number(name: str, value: str, details: list[str], stand: Stand, changes: list[str]) -> str:
    low, high, unit = (*details, "")[:3]
    sizes = _BYTES if unit in _BYTES else _MICROSECONDS if unit else {}
    units = {other: size / sizes[unit] for other, size in sizes.items()}

    def amount(text: str) -> float:
        return values.number(_field(text), units)

    if not float(low) <= amount(value) <= float(high):
        raise Invalid(f"PostgreSQL takes {low} to {high}" + (f" (of {unit})" if unit else ""))
    caps = _CAPS | _SMALL_DISK_CAPS if stand.small_disk else _CAPS
    cap = caps.get(name, _OTHER_BUFFERS_CAP if name.endswith("_buffers") else None)
    if cap and amount(value) > amount(cap):
        changes.append(f"Lowered {name} from {value} to {cap}, to fit the lab's containers.")
        return cap
    for_every_node = dict.fromkeys(("max_wal_senders", "max_replication_slots"), stand.nodes + 1)
    floor = str(_FLOORS.get(name) or for_every_node.get(name, ""))
    if floor and amount(value) < amount(floor):
        changes.append(f"Raised {name} from {value} to {floor}, which the lab's cluster needs.")
        return floor
    return value


def _libraries(name: str, value: str, changes: list[str]) -> str:
    kept = []
    for entry in filter(None, (entry.strip(" \"'") for entry in value.split(","))):
        library = entry.rpartition("/")[2].removesuffix(".so")
        if _LIBRARIES.fullmatch(library) and name != "local_preload_libraries":
            kept.append(library)
        else:
            changes.append(f"Took {library!a} out of {name}: the lab cannot load it.")
    return ",".join(kept)
