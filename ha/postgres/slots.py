"""Makes the server's replication slots match what the core wants."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ha.config.model import Config, PermanentSlot
from ha.core.actions import KeepSlots
from ha.core.slots import slot_name
from ha.postgres.conninfo import connect
from ha.postgres.lsn import format_lsn
from ha.postgres.programs import PostgresError
from ha.postgres.session import Session

_TIMEOUT_S = 10.0
_FREE_TIMEOUT_S = 1.0
_FAILOVER_SLOTS_FROM = 17
_LIST = """
SELECT json_build_object(
  'name', slot_name, 'type', slot_type, 'database', database, 'plugin', plugin,
  'busy', active OR temporary, 'position', restart_lsn - '0/0',
  -- On a standby, the xmin of an idle slot would hold back the primary's vacuum for good.
  'spoilt', wal_status = 'lost' OR (pg_is_in_recovery() AND xmin IS NOT NULL),
  'failover', to_jsonb(slot)->'failover', 'synced', to_jsonb(slot)->'synced')
FROM pg_replication_slots slot
"""
_END_SENDER = """
SELECT pg_terminate_backend(pid, 500)
FROM pg_replication_slots JOIN pg_stat_activity ON pid = active_pid
WHERE slot_name = %s AND slot_type = 'physical' AND application_name = %s
"""


async def free_own_slot(config: Config, address: str) -> None:
    """For a stopped standby. If its host vanished, its old WAL sender still holds the slot.

    Where pg_hba.conf admits neither login, TCP or `wal_sender_timeout` ends that sender later.
    """
    pg, url = config.postgres, f"postgres://{address}"
    for login in (pg.superuser, pg.replication):
        with suppress(PostgresError):
            async with connect(pg, login, url, timeout_s=_FREE_TIMEOUT_S) as connection:
                await connection.execute(_END_SENDER, [slot_name(config.name), config.name])
                return


async def keep_slots(session: Session, config: Config, action: KeepSlots) -> None:
    """A primary's logical slots are never dropped: their consumers would miss changes."""
    found = {slot["name"]: slot for (slot,) in await session.query(_LIST, timeout=_TIMEOUT_S)}
    steps: list[tuple[str, list[object]]] = []
    for name, slot in list(found.items()):
        if slot["busy"] or _ignored(config, slot):
            continue
        # A logical slot may have a member's name. Advanced, it would skip changes.
        target = action.slots.get(name) if slot["type"] == "physical" else None
        unwanted = slot["spoilt"] if name in action.slots else action.drop_others
        if (
            unwanted
            if slot["type"] == "physical"
            else action.following and _superseded(config, slot)
        ):
            steps.append(("SELECT pg_drop_replication_slot(%s)", [name]))
            del found[name]
        elif target and slot["position"] and target > slot["position"]:
            steps.append(("SELECT pg_replication_slot_advance(%s, %s)", [name, format_lsn(target)]))
    create = "SELECT pg_create_physical_replication_slot(%s, true)"
    steps += [(create, [name]) for name in sorted(action.slots.keys() - found.keys())]

    problems = []
    for sql, arguments in steps:
        try:
            await session.query(sql, arguments, timeout=_TIMEOUT_S)
        except PostgresError as error:
            problems.append(str(error))
    if problems:
        raise PostgresError("; ".join(problems))
    for logical in config.slots:
        if logical.database and logical.name not in found:
            await _create_logical(config, logical, logical.name in action.once_existed)


def logical_failover_parameters(
    config: Config, major: int, voters: Iterable[str]
) -> dict[str, str]:
    """Standbys copy the logical slots, and no consumer gets a change before the voters have it."""
    if major < _FAILOVER_SLOTS_FROM or not any(slot.database for slot in config.slots):
        return {}
    if config.postgres.parameters.get("wal_level", "").lower() != "logical":
        return {}  # early releases of 17 would end every standby over it
    return {
        "sync_replication_slots": "on",
        "hot_standby_feedback": "on",
        "synchronized_standby_slots": ",".join(sorted(map(slot_name, voters))),
    }


def _superseded(config: Config, slot: Mapping[str, Any]) -> bool:
    """An old primary's or Patroni's copy pins WAL, and keeps PostgreSQL from making its own."""
    configured = any(slot["name"] == permanent.name for permanent in config.slots)
    return not slot["synced"] and (configured or bool(slot["failover"]))


def _ignored(config: Config, slot: Mapping[str, Any]) -> bool:
    return any(
        all(slot.get(field) == value for field, value in pattern.items())
        for pattern in config.ignore_slots
    )


async def _create_logical(config: Config, slot: PermanentSlot, existed: bool) -> None:
    """On the primary only; PostgreSQL's own slot synchronisation copies it to the standbys."""
    session = Session(lambda: replace(config.postgres, database=slot.database or ""))
    try:
        asked = "SELECT pg_is_in_recovery(), current_setting('server_version_num')::int / 10000"
        [(standby, version)] = await session.query(asked, timeout=_TIMEOUT_S)
        if version < _FAILOVER_SLOTS_FROM:
            raise PostgresError(
                f"not creating the logical slot {slot.name}: before PostgreSQL 17 it cannot "
                "survive a failover, and a new one would skip changes in silence"
            )
        if existed and not standby:
            raise PostgresError(
                f"the logical slot {slot.name} was lost, and a new one would skip changes: seed "
                "its consumer again, then remove the slot from /config and add it back"
            )
        if not standby:
            create = "SELECT pg_create_logical_replication_slot(%s, %s, failover => true)"
            await session.query(create, [slot.name, slot.plugin], timeout=_TIMEOUT_S)
    finally:
        await session.close()
