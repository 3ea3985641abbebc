"""The `bootstrap` section, and the `/config` that a new cluster starts with."""

from functools import reduce
from operator import getitem
from typing import Any

from ha.config import dynamic, methods, values
from ha.config.model import BootstrapConfig, Method
from ha.config.reader import Field, Invalid, Table, ignored
from ha.config.tree import Node, nested, tree_of
from ha.core.settings import SyncMode

DCS_KEY = "bootstrap.dcs"
ADDED_ORIGIN = "default for a new cluster"

# What a new cluster gets unless it says otherwise: key, value, and what for.
_DEFAULTS = (
    ("synchronous_mode", "quorum", "a failover loses no acknowledged commit"),
    ("synchronous_mode_strict", dynamic.AUTO, "three or more members keep two copies of a commit"),
    ("peer_lease", 2, "a silent primary is replaced in seconds"),
    ("failsafe_mode", True, "the primary outlasts an outage of etcd"),
    ("postgresql.use_pg_rewind", True, "a former primary rejoins without a new copy"),
)
_ONLY_IF_SYNCHRONOUS = ("synchronous_mode_strict", "peer_lease")


def _dcs(field: Field) -> Node:
    """The values are judged when they are used, as those in `/config` are."""
    if dynamic.is_standby_cluster(field["standby_cluster"]):
        field["standby_cluster"].reject(dynamic.NO_STANDBY_CLUSTER)
    if not isinstance(field.value, dict):
        raise Invalid("expected `key: value` entries")
    if not field["postgresql"].is_empty:
        field["postgresql"].read(Field.entries)
    return field.node


BOOTSTRAP: Table = {
    "dcs": _dcs,
    "method": values.line,
    "initdb": methods.initdb,
    "pg_hba": values.lines,
    "post_bootstrap": values.command,
    "post_init": values.command,
    "users": ignored("Patroni 4 dropped it too; create users in post_bootstrap"),
}


def bootstrap_section(field: Field) -> BootstrapConfig:
    name = field["method"].node.text if field["method"].value else "initdb"
    blocks = methods.blocks_in(field, BOOTSTRAP, [name])
    found = field.section({**BOOTSTRAP, **{b: methods.bootstrap_method(b) for b in blocks}})
    if name != "initdb" and (name not in blocks or field[name].is_empty):
        field["method"].reject("needs a block of that name under bootstrap, with a command")
    if "post_bootstrap" in found and "post_init" in found:
        field["post_init"].say("ignored: post_bootstrap is set")
    return BootstrapConfig(
        found["dcs"].plain() if "dcs" in found else {},
        found.get(name, Method("initdb")),
        found.get("pg_hba", ()),
        found.get("post_bootstrap", found.get("post_init", ())),
    )


def with_defaults(dcs: Node) -> tuple[Node, tuple[str, ...]]:
    """`bootstrap.dcs` with our defaults added, and a sentence for each."""
    sentences = []
    for key, value, benefit in _DEFAULTS:
        shared, report = dynamic.read_tree(dcs, as_meant=True)
        given = reduce(getitem, key.split("."), Field(dcs, report))
        if not given.is_empty or (
            key in _ONLY_IF_SYNCHRONOUS and shared.settings.sync_mode is SyncMode.OFF
        ):
            continue
        dcs = dcs.overlaid(nested(key, tree_of(value, ADDED_ORIGIN)))
        sentences.append(f"Added {key}: {str(value).lower()}, so that {benefit}.")
    return dcs, tuple(sentences)


def normalised(dcs: Node) -> dict[str, Any]:
    """The document to write: spelled so that Patroni reads what was meant, timings as clamped."""
    shared, report = dynamic.read_tree(dcs, as_meant=True)
    document = dcs.replacing({path: fix.value for path, fix in report.corrections.items()})
    return {**document, **{key: int(getattr(shared.settings, key)) for key in dynamic.MIN_TIMINGS}}
