"""The cluster-wide `/config` document. A bad value in it is reported and skipped, never fatal."""

import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from typing import Any

from ha.config import postgres, values
from ha.config.errors import ConfigError
from ha.config.model import PermanentSlot
from ha.config.reader import Correction, Field, Invalid, Report, Severity, Table, pick, section
from ha.config.tree import Node, check_json, tree_of
from ha.core.settings import Settings, SyncMode

ORIGIN = "/config"
MIN_PEER_LEASE = 0.25
MIN_TIMINGS = {"ttl": 20, "loop_wait": 1, "retry_timeout": 3}
AUTO = "auto"
NO_STANDBY_CLUSTER = "standby clusters are not supported"

# Keys whose field in `Settings` has another name.
FIELD_NAMES = {
    "synchronous_mode": "sync_mode",
    "synchronous_mode_strict": "sync_strict",
    "synchronous_node_count": "sync_node_count",
}
ALIASES = {
    "master_start_timeout": "primary_start_timeout",
    "master_stop_timeout": "primary_stop_timeout",
    "permanent_slots": "slots",
    "permanent_replication_slots": "slots",
}


@dataclass(frozen=True, slots=True)
class Shared:
    """One revision of `/config`, read."""

    settings: Settings
    postgresql: Mapping[str, Any]
    slots: tuple[PermanentSlot, ...]
    ignore_slots: tuple[Mapping[str, str], ...]
    unsupported: tuple[str, ...]


def _timing(field: Field) -> int:
    seconds = values.number(field, counts=values.SECONDS)
    if isinstance(field.value, str) and seconds != int(seconds):
        raise Invalid("expected whole seconds")
    if seconds > values.INT_MAX:
        raise Invalid("is too large")
    if seconds != int(seconds):
        field.say(f"cut to {int(seconds)}: it counts whole seconds")
    return int(seconds)


def _peer_lease(field: Field) -> float:
    seconds = 0 if field.value is False else values.number(field, values.SECONDS)
    if seconds < 0:
        raise Invalid("must be 0 (off) or more")
    return seconds


def _sync_mode(field: Field) -> SyncMode:
    if str(field.value).lower() == "quorum":
        return SyncMode.QUORUM
    try:
        return SyncMode.PRIORITY if values.boolean(field) else SyncMode.OFF
    except Invalid:
        raise Invalid("expected quorum, true or false") from None


def _strictness(field: Field) -> bool | str:
    if str(field.value).lower() == AUTO:
        return AUTO
    try:
        return values.boolean(field)
    except Invalid:
        raise Invalid("expected auto, true or false") from None


_SLOT: Table = {
    "type": values.choice("physical", "logical"),
    "database": values.line,
    "plugin": values.line,
}


def _slot(name: str, field: Field) -> PermanentSlot | None:
    if not re.fullmatch("[a-z0-9_]{1,63}", name):
        raise Invalid("a slot's name has up to 63 lower-case letters, digits and underscores")
    table = {**_SLOT, "cluster_type": values.choice("primary", "standby")}
    found = {} if field.is_empty else field.section(table)
    if found.get("cluster_type") == "standby":
        field.say("ignored: it is for a standby cluster")
        return None
    source = pick(found, "database", "plugin")
    if found.get("type", "logical" if source else "physical") == "physical":
        return PermanentSlot(name)
    if len(source) < 2:
        raise Invalid("a logical slot needs a database and a plugin")
    return PermanentSlot(name, **source)


def _slots(field: Field) -> tuple[PermanentSlot, ...]:
    slots = (child.read(partial(_slot, name)) for name, child in field.entries().items())
    return tuple(filter(None, slots))


def _ignore_slots(field: Field) -> tuple[Mapping[str, str], ...]:
    matchers = (item.read(section({**_SLOT, "name": values.line})) for item in field.items())
    return tuple(matcher for matcher in matchers if matcher is not None)


def is_standby_cluster(field: Field) -> bool:
    """Templates often leave the section in place with nothing to follow."""
    return any(field[key].value for key in ("host", "port", "restore_command"))


_LAG = values.integer(-(2**63), 2**63, counts=values.BYTES)
_KEYS: Table = {
    **dict.fromkeys(MIN_TIMINGS, _timing),
    "peer_lease": _peer_lease,
    "synchronous_mode": _sync_mode,
    "synchronous_mode_strict": _strictness,
    "synchronous_node_count": values.integer(1),
    "failsafe_mode": values.boolean,
    "pause": values.boolean,
    "maximum_lag_on_failover": _LAG,
    "maximum_lag_on_syncnode": _LAG,
    "check_timeline": values.boolean,
    "primary_start_timeout": values.integer(0, counts=values.SECONDS),
    "primary_stop_timeout": values.integer(counts=values.SECONDS),
    "max_timelines_history": values.integer(0),
    "member_slots_ttl": values.integer(0, units=values.SECONDS),
    "postgresql": postgres.shared_section,
    "slots": _slots,
    "ignore_slots": _ignore_slots,
    "standby_cluster": lambda field: is_standby_cluster(field) or None,
}
SHARED: Table = {**_KEYS, **{old: _KEYS[new] for old, new in ALIASES.items()}}


def _clamped(field: Field, asked: Settings) -> Settings:
    """Timings with which a leader can retry twice before its lease runs out."""
    ttl, loop_wait, retry_timeout = (max(getattr(asked, k), low) for k, low in MIN_TIMINGS.items())
    if loop_wait + 2 * retry_timeout > ttl:
        loop_wait = max(ttl - 2 * retry_timeout, 1)
        retry_timeout = min(retry_timeout, (ttl - 1) // 2)
    peer_lease = min(max(asked.peer_lease, MIN_PEER_LEASE), ttl / 3) if asked.peer_lease else 0
    if 3 * peer_lease > ttl:  # by a rounding error
        peer_lease = math.nextafter(peer_lease, 0)
    fitted = replace(
        asked, ttl=ttl, loop_wait=loop_wait, retry_timeout=retry_timeout, peer_lease=peer_lease
    )
    for key in (*MIN_TIMINGS, "peer_lease"):
        before, value = getattr(asked, key), getattr(fitted, key)
        if value > before:
            field[key].say(f"raised from {before:g} to the minimum, {value:g}")
        elif value < before:
            rule = "loop_wait + 2 x retry_timeout" if key in MIN_TIMINGS else "3 x peer_lease"
            field[key].say(f"lowered from {before:g} to {value:g}, so that {rule} <= ttl")
    return fitted


def read_shared(field: Field) -> Shared:
    found = field.section(SHARED)
    for old, new in ALIASES.items():
        if old in found and found.setdefault(new, found[old]) != found[old]:
            field[old].say(f"ignored: {new} is set")
    named = {FIELD_NAMES.get(key, key): value for key, value in found.items()}
    if named.get("sync_strict") == AUTO:
        named |= {"sync_strict": False, "sync_strict_auto": True}
    settings = _clamped(field, Settings(**pick(named, *(f.name for f in fields(Settings)))))
    if settings.peer_lease and settings.sync_mode is SyncMode.OFF:
        field["peer_lease"].say("has no effect while synchronous_mode is off")
    unsupported = ("standby_cluster",) if "standby_cluster" in found else ()
    for key in unsupported:
        field[key].say(NO_STANDBY_CLUSTER, Severity.MISREAD)
    return Shared(
        settings,
        found.get("postgresql", {}),
        found.get("slots", ()),
        found.get("ignore_slots", ()),
        unsupported,
    )


def by_key(settings: Settings) -> dict[str, Any]:
    """Every setting, under its key in `/config`."""
    keys = {name: key for key, name in FIELD_NAMES.items()}
    named = asdict(settings)
    if named.pop("sync_strict_auto"):
        named["sync_strict"] = AUTO
    return {keys.get(name, name): value for name, value in named.items()}


def read_tree(tree: Node, key: str = "", *, as_meant: bool = False) -> tuple[Shared, Report]:
    if not isinstance(tree.value, dict):
        raise ConfigError([f"{tree.origin}: expected a JSON object"])
    report = Report(
        dict.fromkeys(("parameters", "pg_hba", "use_pg_rewind"), "postgresql"), as_meant
    )
    return read_shared(Field(tree, report, key)), report


def settings_from(dynamic: Mapping[str, Any] | None) -> tuple[Settings, tuple[str, ...]]:
    """The settings in one revision of `/config`, and notes on what was skipped or adjusted."""
    shared, report = read_tree(tree_of({} if dynamic is None else dynamic, ORIGIN))
    return shared.settings, report.notes()


def problems_in(dynamic: object, before: object = None) -> list[str]:
    """Why `dynamic` should not be written to `/config`.

    What was already wrong in `before` is left out, so that an old typo never blocks a `pause`.
    Unknown keys and timings that will be adjusted are no obstacle.
    """
    try:
        _, report = read_tree(tree_of(dynamic, ORIGIN))
    except ConfigError as error:
        return list(error.problems)
    known = set(problems_in(before) if before else ())
    found = [p for p in report.messages(Severity.INVALID, Severity.MISREAD) if p not in known]
    try:
        check_json(dynamic)
    except ValueError as error:
        return found or [f"{ORIGIN}: {error}"]
    return found


def corrections_in(dynamic: Mapping[str, Any] | None) -> dict[str, Correction]:
    """The notes of `settings_from` on values that miss their clear aim, each with its remedy."""
    tree = tree_of(dynamic or {}, ORIGIN)
    notes, meant = read_tree(tree)[1].notes(), read_tree(tree, as_meant=True)[1]
    found = {}
    for correction in meant.corrections.values():
        about = f"{ORIGIN}: {correction.key}: "
        note = next((note for note in notes if note.startswith(about)), None)
        if note and correction.key in meant.sources:  # it is valid once it is read as meant
            found[note] = correction
    return found
