"""The ways to fill a data directory: initdb, pg_basebackup, and the user's own commands."""

import re
from collections.abc import Collection

from ha.config import values
from ha.config.model import Method
from ha.config.parameters import bootstrap_recovery
from ha.config.reader import Field, Invalid, Reader, Table, ignored, pick

_SET_BY_AGENT = ignored("the agent sets it")
_OPTION_NAME = re.compile(r"\w[\w.-]*", re.ASCII)


def _options(field: Field, reserved: Collection[str]) -> tuple[str, ...]:
    """Long options from a mapping, or from a list of names and one-entry mappings."""
    pairs: list[tuple[str, Field, str | bool]] = []
    for item in [field] if isinstance(field.value, dict) else field.items():
        if not isinstance(item.value, dict):
            name, equals, typed = values.line(item).partition("=")
            pairs.append((name, item, typed if equals else True))
            continue
        for name, child in item.entries().items():
            is_flag = isinstance(child.value, bool | None)
            pairs.append((name, child, child.value is not False if is_flag else values.line(child)))
    options = []
    for typed_name, item, value in pairs:
        name = typed_name.removeprefix("--")
        if not _OPTION_NAME.fullmatch(name):
            item.reject("expected an option such as `data-checksums` or `encoding: UTF8`")
        elif name in reserved:
            item.read(_SET_BY_AGENT)
        elif value is not False:
            options.append(f"--{name}" if value is True else f"--{name}={value}")
    field.record(tuple(options))
    return tuple(options)


def initdb(field: Field) -> Method:
    reserved = ("pgdata", "pwfile", "pwprompt", "nosync", "no-sync", "sync-only", "version")
    return Method("initdb", options=_options(field, reserved))


def basebackup(field: Field) -> Method:
    reserved = ("pgdata", "format", "wal-method", "xlog-method", "gzip", "compress", "version")
    connection = ("dbname", "host", "port", "username", "password")
    return Method("basebackup", options=_options(field, reserved + connection))


def _argument(field: Field) -> str:
    # Scripts written for Patroni expect booleans as True and False.
    return str(field.value) if isinstance(field.value, bool) else values.text(field)


def _block(field: Field, table: Table) -> tuple[dict[str, object], dict[str, object]]:
    """A method's own settings, and the rest, which become `--key=value` arguments."""
    extra = [name for name in field.entries() if name not in table]
    if not all(map(_OPTION_NAME.fullmatch, extra)):
        raise Invalid("has a key that cannot be an option's name")
    found = field.section({**dict.fromkeys(extra, _argument), **table})
    return found, pick(found, *extra)


def _arguments(options: dict[str, object]) -> tuple[str, ...]:
    return tuple(f"--{name}={value}" for name, value in options.items())


def clone_method(name: str) -> Reader:
    switches = ("keep_data", "no_params", "no_leader", "no_master")
    table = {
        "command": values.command,
        **dict.fromkeys(switches, values.truthy),
        **dict.fromkeys(("scope", "role", "datadir", "connstring"), _SET_BY_AGENT),
    }

    def read(field: Field) -> Method:
        found, options = _block(field, table)
        if not found.get("no_params"):
            options |= pick(found, *switches)
        return Method(
            name,
            **{"command": (name,), **pick(found, "command", "keep_data", "no_params")},
            options=_arguments(options),
            no_leader=bool(found.get("no_leader", found.get("no_master"))),
        )

    return read


def bootstrap_method(name: str) -> Reader:
    own = {
        "command": values.command,
        "no_params": values.truthy,
        "keep_existing_recovery_conf": values.truthy,
        "recovery_conf": bootstrap_recovery,
    }

    def read(field: Field) -> Method:
        found, options = _block(field, own | dict.fromkeys(("scope", "datadir"), _SET_BY_AGENT))
        if field["command"].is_empty:
            field["command"].reject("is required")
        return Method(name, options=_arguments(options), **pick(found, *own))

    return read


def blocks_in(field: Field, table: Table, chosen: Collection[str]) -> list[str]:
    """The keys of a section that describe a method: the chosen ones, and any with a command."""
    return [
        name
        for name, child in field.entries().items()
        if name not in table and (name in chosen or not child["command"].is_empty)
    ]
