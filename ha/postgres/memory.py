"""Keeps the core's `Memory` on disk."""

import logging
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from ha.config.model import PostgresConfig
from ha.config.tree import check_json
from ha.core.local import Memory, Takeover
from ha.etcd.fields import optional, seconds, typed, url, whole
from ha.etcd.keys import document_of, read_roster
from ha.postgres.datadir import recall, remember
from ha.postgres.files import read_file, remove_file, write_file
from ha.postgres.programs import PostgresError, reporting

log = logging.getLogger(__name__)

FORMAT = 1
# Backup tools skip names that begin like this, so a restored or cloned directory lacks it.
_VOUCHER = "pgsql_tmp.ha-vouched"


def load(pg: PostgresConfig, name: str) -> Memory:
    saved = recall(pg)
    with reporting(f"read {pg.data_dir}"):
        vouched = read_file(pg.data_dir / _VOUCHER) == name
    usable = {}
    for field, read in _READERS.items():  # one by one: a bad takeover must not cost the epoch
        try:
            if saved.get(field) is not None:
                check_json(saved[field])
                usable[field] = read(saved[field])
        except ValueError as error:
            log.warning("ignoring %s in memory.json: %s", field, error)
    return Memory(vouched, **usable)


def _members(saved: object) -> dict[str, str]:
    return {name: url(at, "an address") for name, at in typed(saved, dict, "it").items()}


def _takeover(saved: object) -> Takeover:
    fields = typed(saved, dict, "it")
    phases = typed(fields.get("phases"), dict, "phases")
    if not all(map(str.isidentifier, phases)):  # they become labels in /metrics
        raise ValueError("a phase has no proper name")
    return Takeover(
        seconds(fields.get("wall_time"), "wall_time"),
        optional(fields, "previous", str),
        typed(fields.get("cause"), str, "cause"),
        {phase: seconds(took, phase) for phase, took in phases.items()},
    )


_READERS: dict[str, Callable[[object], Any]] = {
    "epoch": lambda saved: whole(saved, "it"),
    "members": _members,
    "takeover": _takeover,
    "roster": read_roster,
}


def save(pg: PostgresConfig, name: str, memory: Memory) -> None:
    if memory.vouched:
        with reporting(f"write to {pg.data_dir}"):
            write_file(pg.data_dir / _VOUCHER, name)
    saved = {"format": FORMAT, **asdict(memory), "roster": document_of(memory.roster)}
    del saved["vouched"]
    if not remember(pg, saved):
        raise PostgresError("cannot save the list of members")


def withdraw_voucher(pg: PostgresConfig) -> None:
    with reporting(f"write to {pg.data_dir}"):
        remove_file(pg.data_dir / _VOUCHER)
