"""Asks a running server what it is doing, and puts that in the core's terms."""

import asyncio
from dataclasses import replace
from typing import Any

from ha.config.model import PostgresConfig
from ha.core.cluster import Fork
from ha.core.local import Local, Role, Sender
from ha.core.settings import UNREPLICATED_COMMITS
from ha.postgres import segments, standby_names
from ha.postgres.lsn import lineage, timeline_of
from ha.postgres.session import Session
from ha.postgres.wal import LocalWal, read_history

Facts = dict[str, Any]

_UNREPLICATED = "|".join(UNREPLICATED_COMMITS)

# The order matters: a position is final only if it was read after the WAL receiver was seen gone.
_LOOK = f"""
WITH activity AS MATERIALIZED (SELECT * FROM pg_stat_get_activity(NULL))
SELECT json_build_object(
  'loaded', pg_conf_load_time(),
  'names', current_setting('synchronous_standby_names'),
  'conninfo', current_setting('primary_conninfo'),
  'restore', current_setting('restore_command'),
  'delayed', current_setting('recovery_min_apply_delay') <> '0',
  'recovery', recovery,
  'startup', (SELECT ARRAY[wait_event_type, wait_event] FROM activity
              WHERE backend_type = 'startup'),
  'receiver', (SELECT pid FROM activity WHERE backend_type = 'walreceiver'),
  'streaming_timeline', (SELECT received_tli FROM pg_stat_get_wal_receiver()
                         WHERE status = 'streaming'),
  'received', CASE WHEN recovery THEN pg_last_wal_receive_lsn() - '0/0' END,
  'replayed', CASE WHEN recovery THEN pg_last_wal_replay_lsn() - '0/0' END,
  'replayed_timestamp', CASE WHEN recovery THEN pg_last_xact_replay_timestamp() END,
  'paused', CASE WHEN recovery THEN pg_is_wal_replay_paused() END,
  'flushed', CASE WHEN NOT recovery THEN pg_current_wal_flush_lsn() - '0/0' END,
  'segment', CASE WHEN NOT recovery THEN pg_walfile_name(pg_current_wal_flush_lsn()) END,
  'flushing', EXISTS (SELECT FROM activity WHERE lower(wait_event) IN ('walwrite', 'walsync')),
  'senders', (SELECT json_agg(json_build_object(
      'usename', pg_get_userbyid(usesysid), 'application_name', application_name,
      'client_addr', client_addr, 'state', sender.state, 'sync_state', sync_state,
      'sync_priority', sync_priority, 'flushed', flush_lsn - '0/0') ORDER BY flush_lsn NULLS FIRST)
    FROM pg_stat_get_wal_senders() sender JOIN activity USING (pid) WHERE datid IS NULL),
  'exempt', (SELECT json_agg(concat_ws(' in ',
      coalesce('role ' || nullif(setrole, 0)::regrole, 'every role'),
      (SELECT 'database ' || datname FROM pg_database WHERE oid = setdatabase)))
    FROM pg_db_role_setting, unnest(setconfig) setting
    WHERE NOT recovery AND setting ~* '^synchronous_commit=({_UNREPLICATED})$'),
  'slots', (SELECT json_object_agg(slot_name, coalesce(confirmed_flush_lsn, restart_lsn) - '0/0')
    FROM pg_get_replication_slots()
    WHERE restart_lsn IS NOT NULL AND NOT temporary AND wal_status <> 'lost'))
FROM pg_is_in_recovery() recovery
"""
# Too slow for every look, and only a reload or a restart changes the answer.
_SETTINGS = f"""
SELECT json_build_object(
  'postmaster_start_time', pg_postmaster_start_time(),
  'server_version', current_setting('server_version_num')::int,
  'segment_bytes', pg_size_bytes(current_setting('wal_segment_size')),
  'page_bytes', current_setting('wal_block_size')::int,
  'archive_mode', current_setting('archive_mode'),
  'archive_command', current_setting('archive_command'),
  'archive_library', current_setting('archive_library'),
  'commits_overridden', EXISTS (SELECT FROM pg_file_settings WHERE name = 'synchronous_commit'
    AND setting ~* '^({_UNREPLICATED})$' AND sourcefile LIKE '%/postgresql.auto.conf'),
  'pending', (SELECT json_object_agg(name, current_setting(name)) FROM pg_settings
              WHERE pending_restart),
  'command_line', (SELECT json_object_agg(name, setting) FROM pg_settings
                   WHERE source = 'command line'))
"""
_WAITS_FOR_WAL = ("RecoveryRetrieveRetryInterval", "RecoveryWalStream")
_WAITS_FOR_QUERIES = ("RecoveryConflictSnapshot", "RecoveryConflictTablespace", "BufferPin", "Lock")


def _replay_waits_for(facts: Facts) -> str:
    """The startup process's wait event; for a lock, whichever it is, "Lock"."""
    kind, event = facts["startup"] or (None, None)
    return str(kind if kind == "Lock" else event)


def blocked_by_query(facts: Facts) -> bool:
    return _replay_waits_for(facts) in _WAITS_FOR_QUERIES


def restores(facts: Facts) -> bool:
    return _replay_waits_for(facts) == "RestoreCommand"


def receiver_gone(facts: Facts) -> bool:
    """While replay waits for the stream, a receiver has been asked for even if none shows yet."""
    return facts["receiver"] is None and _replay_waits_for(facts) != "RecoveryWalStream"


def waits_out_delay(facts: Facts) -> bool:
    """And gets no more WAL meanwhile."""
    waiting = _replay_waits_for(facts) in ("RecoveryApplyDelay", "RecoveryPause")
    return facts["delayed"] and waiting and facts["receiver"] is None


class Sight:
    """Lives as long as one postmaster."""

    def __init__(self, session: Session) -> None:
        self.facts: Facts = {}
        self.settings: Facts = {}
        self._session = session
        self._history: tuple[int, tuple[Fork, ...]] = (1, ())
        self._unreplayed: tuple[object, int] | None = None

    async def ask(self, timeout: float) -> Facts:
        facts: Facts = await self._session.value(_LOOK, timeout=timeout)
        if facts["loaded"] != self.facts.get("loaded") and self.settings:
            self.settings["outdated"] = True
        self.facts = facts
        return facts

    async def look(self, pg: PostgresConfig, local: Local, timeout: float) -> Local:
        """Completes `local`, which holds what is known without SQL."""
        flushed_before = self.facts.get("flushed")
        facts = await self.ask(timeout)
        if not self.settings or self.settings.get("outdated"):
            self.settings = await self._session.value(_SETTINGS, timeout=timeout)
        local = replace(
            local,
            ready=True,
            answering=True,
            names_in_force=standby_names.parse(facts["names"]),
            slots=facts["slots"] or {},
            archives=self.settings["archive_mode"] == "on",
        )
        if facts["recovery"]:
            return await self._as_standby(pg, local, facts)
        timeline = timeline_of(facts["segment"])
        if timeline != self._history[0]:
            switches = await asyncio.to_thread(read_history, pg, timeline)
            self._history = timeline, tuple(Fork(s.timeline, s.lsn, s.reason) for s in switches)
        return replace(
            local,
            role=Role.PRIMARY,
            stuck=local.stuck or (facts["flushing"] and facts["flushed"] == flushed_before),
            timeline=timeline,
            position=facts["flushed"],
            history=self._history[1],
            senders={
                sender["application_name"]: Sender(sender["state"] == "streaming", flushed)
                for sender in facts["senders"] or ()
                if (flushed := sender["flushed"]) is not None
            },
        )

    async def _as_standby(self, pg: PostgresConfig, local: Local, facts: Facts) -> Local:
        received, replayed = facts["received"], facts["replayed"] or 0
        waiting_for = _replay_waits_for(facts)
        streaming = facts["streaming_timeline"] is not None
        timeline = facts["streaming_timeline"] or await asyncio.to_thread(
            segments.newest_timeline, pg
        )
        if waits_out_delay(facts):
            received, drained = await self._end_of_unreplayed(pg, timeline, facts), False
        elif received is None:  # nothing was asked for since the start, so pg_wal comes first
            drained = waiting_for in _WAITS_FOR_WAL
        elif received <= replayed or streaming or waiting_for not in _WAITS_FOR_WAL:
            drained = received <= replayed
        else:
            # Replay also sleeps between a broken stream and reading the rest from pg_wal.
            sizes = self.settings["segment_bytes"], self.settings["page_bytes"]
            end = await asyncio.to_thread(segments.record_end, pg, timeline, replayed, *sizes)
            drained = end > received  # what is left is half a record
        asleep = not drained and waiting_for == "RecoveryRetrieveRetryInterval"  # a reload wakes it
        cut_off = not facts["conninfo"] and not facts["restore"] and receiver_gone(facts)
        return replace(
            local,
            role=Role.STANDBY,
            timeline=timeline,
            position=replayed if drained else max(received or 0, replayed),
            received=received,
            replayed=replayed,
            streaming=streaming,
            restoring=not streaming and bool(facts["restore"]),
            detached=cut_off and not restores(facts) and local.upstream is None,
            drained=drained,
            replay_held=facts["paused"] or blocked_by_query(facts) or asleep,
            replay_delayed=facts["delayed"],
        )

    async def _end_of_unreplayed(self, pg: PostgresConfig, timeline: int, facts: Facts) -> int:
        """A delayed standby must tell where its WAL ends without replaying it."""
        key = timeline, facts["received"], facts["restore"] and facts["replayed"]
        if self._unreplayed is None or self._unreplayed[0] != key:
            wal = await asyncio.to_thread(LocalWal, pg)
            past = lineage(await asyncio.to_thread(read_history, pg, timeline), timeline, 0)
            self._unreplayed = key, await wal.reach(past, facts["replayed"])
        return max(self._unreplayed[1], int(facts["replayed"]))

    def pending_restart(self, pg: PostgresConfig) -> dict[str, dict[str, str]]:
        """The command line beats the files, so PostgreSQL flags only some of these itself."""
        running: dict[str, str] = dict(self.settings.get("pending") or {})
        for name, value in (self.settings.get("command_line") or {}).items():
            running.pop(name, None)
            if pg.parameters.get(name, value) != value:
                running[name] = value
        return {
            name: {"old_value": value, "new_value": pg.parameters.get(name, "?")}
            for name, value in running.items()
        }

    def for_rest(self) -> Facts:
        """Under Patroni's names."""
        facts, settings = self.facts, self.settings
        if not facts or not settings:
            return {}
        shown = {
            "postmaster_start_time": settings["postmaster_start_time"].replace("T", " "),
            "server_version": settings["server_version"],
        }
        if facts["recovery"]:
            replayed_at = facts["replayed_timestamp"]
            shown["replayed_timestamp"] = replayed_at and replayed_at.replace("T", " ")
            shown["paused"] = facts["paused"]
        if facts["senders"]:
            shown["replication"] = [
                {name: value for name, value in sender.items() if name != "flushed"}
                for sender in facts["senders"]
            ]
        return shown
