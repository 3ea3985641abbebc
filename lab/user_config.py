"""Turns a user's Patroni configuration into a lab cluster that behaves like theirs.

The result is built from the keys that are known to be harmless, never by deleting from the
user's document, so a secret under a key that nobody foresaw stays behind.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ha.config import ConfigError, dynamic, methods, postgres
from ha.config.files import read_path
from ha.config.model import PermanentSlot
from ha.config.reader import Field, Reader, Report, pick, section, suggestion
from ha.config.tags import TAGS, tags_section
from ha.config.tree import Node
from ha.core.settings import Settings, SyncMode
from lab import user_parameters
from lab.errors import LabError
from lab.files import overlay
from lab.stand import Stand

_NODE_FILE, _SHOW_CONFIG = "a patroni.yml", "the output of `patronictl show-config`"
_STORES = ("etcd", "etcd3", "consul", "zookeeper", "exhibitor", "kubernetes", "raft")
_MODES = {SyncMode.OFF: False, SyncMode.PRIORITY: True, SyncMode.QUORUM: "quorum"}
_KEPT = (
    "use_pg_rewind",
    "use_slots",
    "remove_data_directory_on_rewind_failure",
    "remove_data_directory_on_diverged_timelines",
    "pg_ctl_timeout",
    "parameters",
)
_REASONS = {
    "|".join(_STORES): "the lab runs its own etcd, with API version 3",
    "scope|name|namespace|cluster_name|database|restapi|ctl|listen|.*_address|use_unix_socket.*": (
        "the lab has its own names and addresses"
    ),
    ".*_dir|bin_name|pgpass|custom_conf|log": "the lab has its own paths and logs",
    "authentication|superuser|replication|users|pg_hba|pg_ident": (
        "the lab has its own users, passwords and access rules"
    ),
    "callbacks|pre_promote|before_stop|post_bootstrap|post_init": "the lab runs no script of yours",
    "method|create_replica_methods?|basebackup|rewind": (
        "the lab runs initdb, pg_basebackup and pg_rewind with its own options"
    ),
    "recovery_conf": "the lab has no archive and no delayed standby",
    "watchdog": "the containers have no watchdog device",
    "citus": "the lab runs one plain PostgreSQL cluster",
    "|".join(dynamic.SHARED): "Patroni ignores it there too",
}


def adapt(stand: Stand, paths: Sequence[Path]) -> tuple[Stand, list[str]]:
    """`stand` with the user's settings, and a sentence for each thing that had to change."""
    if not paths:
        return stand, []
    sources = _read(paths)
    report, changes = Report(), list[str]()
    trees = {kind: Field(tree, report) for kind, (_, tree) in sources.items()}
    node = trees.get(_NODE_FILE, Field(Node({}, ""), report))
    if _SHOW_CONFIG in trees and not node["bootstrap"]["dcs"].is_empty:
        changes.append("Left out bootstrap.dcs: the output of show-config takes its place.")
    if stand.profile != "default":
        changes.append(f"Left out the profile {stand.profile}: your settings take its place.")
    _leave_out(node, ("bootstrap", "postgresql", "tags"), changes)
    dcs = _dcs(trees.get(_SHOW_CONFIG, node["bootstrap"]["dcs"]), stand, changes)
    local = _bootstrap(node["bootstrap"], stand, changes)
    local["postgresql"] = _postgresql(node["postgresql"], section(postgres.LOCAL), changes)
    _fit_parameters(dcs["postgresql"], local["postgresql"], stand, changes)
    tags = _tags(node["tags"], stand, changes)
    path = sources.get(_NODE_FILE, next(iter(sources.values())))[0]
    adapted = replace(
        stand,
        profile="default",
        dcs=overlay(dcs, stand.dcs),
        local=overlay(local, stand.local),
        tags=overlay(tags, stand.tags),
        label=re.sub(r"[^\w.-]+", "-", path.absolute().stem).strip(".-")[:60] or "config",
    )
    return adapted, list(dict.fromkeys([*(f"{note}." for note in report.notes()), *changes]))


def _read(paths: Sequence[Path]) -> dict[str, tuple[Path, Node]]:
    sources: dict[str, tuple[Path, Node]] = {}
    for path in paths:
        try:
            tree = read_path(path)
        except ConfigError as error:
            raise LabError(f"Cannot read {error.problems[0]}.") from None
        kind = _kind(path, Field(tree, Report()))
        if kind in sources:
            raise LabError(f"Both {sources[kind][0]} and {path} are {kind}: give only one.")
        sources[kind] = path, tree
    return sources


def _kind(path: Path, root: Field) -> str:
    keys = root.entries().keys()
    if keys & {"scope", "name", "bootstrap", "restapi", *_STORES}:
        return _NODE_FILE
    if keys & (dynamic.SHARED.keys() - {"postgresql"}):
        return _SHOW_CONFIG
    if "tags" in keys or any(root["postgresql"][key].value for key in ("listen", "data_dir")):
        return _NODE_FILE
    if "postgresql" in keys:
        return _SHOW_CONFIG
    raise LabError(f"{path} is neither {_NODE_FILE} nor {_SHOW_CONFIG}.")


def _entries(field: Field) -> dict[str, Field]:
    """Skipping a broken section would test settings that are not the user's."""
    if field.is_empty:
        return {}
    if not isinstance(field.value, dict):
        raise LabError(f"{field.node.origin}: {field.key} needs `key: value` entries.")
    return {name: child for name, child in field.entries().items() if not child.is_empty}


def _leave_out(field: Field, kept: Collection[str], changes: list[str]) -> None:
    by_reason: dict[str, list[str]] = {}
    for name, child in _entries(field).items():
        if name not in kept:
            reasons = (why for pattern, why in _REASONS.items() if re.fullmatch(pattern, name))
            reason = next(reasons, f"the lab has no use for it{suggestion(name, kept)}")
            by_reason.setdefault(reason, []).append(child.key)
    changes += (f"Left out {', '.join(keys)}: {reason}." for reason, keys in by_reason.items())


def _only(field: Field, names: Collection[str]) -> Field:
    kept = {name: child.node for name, child in _entries(field).items() if name in names}
    return replace(field, node=Node(kept, field.node.origin))


def _dcs(field: Field, stand: Stand, changes: list[str]) -> dict[str, Any]:
    """Every setting is spelled out, so that no agent adds a default of its own."""
    shared = dynamic.read_shared(
        _only(field, _entries(field).keys() - {"postgresql", "standby_cluster"})
    )
    dcs = _spelled_out(shared.settings)
    if dcs.pop("pause"):
        changes.append("Left out pause: a paused cluster would never start.")
    if dynamic.is_standby_cluster(field["standby_cluster"]):
        changes.append("Left out standby_cluster: the lab's cluster has a primary of its own.")
    if dcs["peer_lease"] and stand.agent == "patroni":
        dcs["peer_lease"] = 0
        changes.append("Left out peer_lease: Patroni does not have it.")
    shared_postgresql = _postgresql(field["postgresql"], postgres.shared_section, changes)
    dcs["postgresql"] = {"use_pg_rewind": False, **shared_postgresql}
    logical = shared_postgresql.get("parameters", {}).get("wal_level") == "logical"
    if slots := _slots(shared.slots, logical, changes):
        dcs["slots"] = slots
    if shared.ignore_slots:
        dcs["ignore_slots"] = [dict(matcher) for matcher in shared.ignore_slots]
    return dcs


def _spelled_out(settings: Settings) -> dict[str, Any]:
    return dynamic.by_key(settings) | {"synchronous_mode": _MODES[settings.sync_mode]}


def _slots(slots: Sequence[PermanentSlot], logical: bool, changes: list[str]) -> dict[str, Any]:
    kept = {}
    for slot in slots:
        if slot.database is None:
            kept[slot.name] = {"type": "physical"}
        elif slot.database != "postgres":
            changes.append(f"Left out the slot {slot.name}: the lab lacks its database.")
        elif slot.plugin not in ("pgoutput", "test_decoding"):
            changes.append(f"Left out the slot {slot.name}: the lab lacks its plugin.")
        elif not logical:
            changes.append(f"Left out the slot {slot.name}: wal_level is not logical.")
        else:
            kept[slot.name] = {"type": "logical", "database": "postgres", "plugin": slot.plugin}
    return kept


def _postgresql(field: Field, reader: Reader, changes: list[str]) -> dict[str, Any]:
    _leave_out(field, _KEPT, changes)
    _entries(field["parameters"])
    return dict(reader(_only(field, _KEPT)))


def _fit_parameters(
    shared: dict[str, Any], local: dict[str, Any], stand: Stand, changes: list[str]
) -> None:
    """Each stays where it was set, so that a later change to /config acts as it would at home."""
    own = local.get("parameters", {})
    inherited = {k: v for k, v in shared.get("parameters", {}).items() if k not in own}
    for place, parameters in ((shared, inherited), (local, own)):
        given = {name: value for name, value in parameters.items() if value is not None}
        place["parameters"] = user_parameters.fit(given, stand, changes)
    in_force = shared["parameters"] | local["parameters"]
    if in_force.get("archive_mode", "off") != "off" and "archive_command" not in in_force:
        shared["parameters"]["archive_command"] = "true"
        changes.append("Added an archive_command that does nothing, so that WAL is recycled.")


def _bootstrap(field: Field, stand: Stand, changes: list[str]) -> dict[str, Any]:
    plain = ("method",) if field["method"].value == "initdb" else ()
    _leave_out(field, ("dcs", "initdb", *plain), changes)
    method = None if field["initdb"].is_empty else field["initdb"].read(methods.initdb)
    if method is None:
        return {}
    options: list[Any] = [{"encoding": "UTF8"}]
    for option in method.options:
        name = option.removeprefix("--").partition("=")[0]
        if name == "data-checksums" or (name == "no-data-checksums" and stand.postgres >= 18):
            options.append(name)
        elif not re.fullmatch(r"--(encoding=|locale=C\.)UTF-?8", option, re.IGNORECASE):
            changes.append(f"Left out the initdb option {name}: the lab uses C.UTF-8 and defaults.")
    return {"bootstrap": {"initdb": options}}


def _tags(field: Field, stand: Stand, changes: list[str]) -> dict[str, Any]:
    _leave_out(field, TAGS, changes)
    tags = pick(tags_section(_only(field, TAGS))[1], *TAGS)
    *_, upstream, last = stand.ordinary_nodes
    if tags.pop("nostream", False):
        changes.append("Left out the tag nostream: the lab has no archive to replay.")
    if "replicatefrom" in tags:
        tags["replicatefrom"] = upstream
        changes.append(f"Pointed the tag replicatefrom at {upstream}.")
    if tags:
        changes.append(f"Gave your tags ({', '.join(tags)}) to {last} alone.")
    return tags
