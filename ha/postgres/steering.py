"""Quick changes to a running server. These lie on the failover path."""

import asyncio
import os
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from ha import clock
from ha.core.actions import Promote
from ha.core.local import Local, Role, StandbyNames
from ha.postgres import standby_names
from ha.postgres.archiver import release_ready_files
from ha.postgres.postmaster import Postmaster
from ha.postgres.programs import BULK_TIMEOUT_S, PostgresError, finish
from ha.postgres.seams import history_is_ahead, mend_seams
from ha.postgres.server import SQL_TIMEOUT_S, Server, Wiring
from ha.postgres.session import Session
from ha.postgres.sight import Facts, blocked_by_query, receiver_gone, restores
from ha.postgres.timelines import skip_to

POLL_S = 0.005
SETTLE_TIMEOUT_S = 5.0
_RESTORE_TIMEOUT_S = 1.0
# Before these releases, a commit did not wait for a standby until the checkpointer had started.
_EARLY_COMMITS_WAIT_FROM = {15: 150013, 16: 160009, 17: 170005}
_IS_PRIMARY = "SELECT NOT pg_is_in_recovery()"
_END_SESSIONS = """
SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity
WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()
"""
_END_QUERIES = f"{_END_SESSIONS} AND state <> 'idle'"


@asynccontextmanager
async def within(seconds: float, what: str) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise PostgresError(f"{what} within {seconds:g} s") from None


async def rewire(server: Server, wiring: Wiring) -> Facts:
    """Writes the files, reloads, and returns once a session sees the new values."""
    await server.write(wiring)
    if server.postmaster is None:
        raise PostgresError("PostgreSQL has stopped")
    server.postmaster.reload()
    wanted = server.replication(wiring)
    async with within(SETTLE_TIMEOUT_S, "PostgreSQL did not take up its new configuration"):
        while True:
            facts = await server.sight.ask(SQL_TIMEOUT_S)
            named = wanted.standby_names in (None, facts["names"])
            if named and facts["conninfo"] == wanted.primary_conninfo:
                return facts
            await asyncio.sleep(POLL_S)


async def detach(server: Server, undelay: bool = False) -> None:
    """A reload alone leaves the WAL receiver running for as long as replay waits on a query."""
    before = server.wiring
    wiring = Wiring(None, server.standby_names, before.gated, before.undelayed or undelay)
    facts = await rewire(server, wiring)
    free_replay = wiring.undelayed or not facts["delayed"]
    restore_deadline = clock.now() + _RESTORE_TIMEOUT_S
    async with within(SETTLE_TIMEOUT_S, "the WAL receiver did not stop"):
        while True:
            if facts["receiver"]:
                with suppress(ProcessLookupError):
                    os.kill(facts["receiver"], signal.SIGTERM)
            if free_replay and facts["paused"]:
                await server.session.query("SELECT pg_wal_replay_resume()", timeout=SQL_TIMEOUT_S)
            if free_replay and blocked_by_query(facts):
                await server.session.query(_END_QUERIES, timeout=SQL_TIMEOUT_S)
            if restores(facts):
                if server.postmaster and clock.now() > restore_deadline:
                    await asyncio.to_thread(server.postmaster.kill_restore_command)
                    raise PostgresError("restore_command hangs; PostgreSQL will start without it")
            elif receiver_gone(facts):
                return
            await asyncio.sleep(POLL_S)
            facts = await server.sight.ask(SQL_TIMEOUT_S)


async def promote(server: Server, action: Promote) -> None:
    local, postmaster, pg = server.last_look, server.postmaster, server.pg
    if postmaster is None:
        raise PostgresError("PostgreSQL has stopped")
    await _cross_the_seam(server, postmaster, local)
    if action.archived:
        await finish(release_ready_files, pg, action.archived, await server.segment_bytes())
    if action.timeline > local.timeline + 1:
        replayed = local.replayed or local.position or 0
        await finish(skip_to, pg, action.timeline, local.timeline, replayed)
    wiring = Wiring(None, action.names, action.gated, undelayed=True)
    # While no commit could be acknowledged, the real names may arrive during the promotion.
    harmless = local.detached and (local.names_in_force.blocks_writes or action.names is None)
    harmless &= local.gated or not action.gated
    if harmless:
        await finish(postmaster.promote)
    if local.ready:
        await rewire(server, wiring)
    else:
        await server.write(wiring)
        postmaster.reload()
    if local.ready and action.gated and not local.gated:
        await server.session.query(_END_SESSIONS, timeout=SQL_TIMEOUT_S)
    if not harmless and local.role is Role.STANDBY:
        await finish(postmaster.promote)
    async with within(server.config.settings.retry_timeout, "PostgreSQL was not promoted"):
        while postmaster.alive:
            with suppress(PostgresError):  # it may take no session until it is promoted
                if await server.session.value(_IS_PRIMARY, timeout=SQL_TIMEOUT_S):
                    return
            await asyncio.sleep(POLL_S)


async def _cross_the_seam(server: Server, postmaster: Postmaster, local: Local) -> None:
    pg, position = server.pg, local.position or 0
    await finish(mend_seams, pg, position)
    ahead = await asyncio.to_thread(history_is_ahead, pg, local.timeline, position)
    if ahead and not postmaster.pinned():
        server.pin_next_start = local.timeline
        await postmaster.stop("immediate", POLL_S)
        raise PostgresError("restarting PostgreSQL, which aims at a timeline that it never reached")


async def set_names(server: Server, names: StandbyNames | None) -> None:
    await rewire(server, replace(server.wiring, names=names))


async def admit(server: Server) -> None:
    if server.sight.facts.get("recovery") is False and _may_skip_waits(server):
        await checkpoint(server, BULK_TIMEOUT_S)
    await rewire(server, replace(server.wiring, gated=False))


def _may_skip_waits(server: Server) -> bool:
    version = int(server.sight.settings.get("server_version", 150000))
    return not server.checkpointed and version < _EARLY_COMMITS_WAIT_FROM.get(version // 10000, 0)


async def checkpoint(server: Server, timeout: float) -> None:
    session = Session(lambda: server.pg)  # looks must not queue behind it
    try:
        await session.query("CHECKPOINT", timeout=timeout)
        server.checkpointed = True
    finally:
        await session.close()


async def prove(server: Server, names: StandbyNames) -> int:
    """Backends learn that commits must wait from the checkpointer, and SQL cannot show when."""
    wiring = server.wiring
    if not server.names_proven or _may_skip_waits(server):
        await checkpoint(server, BULK_TIMEOUT_S)
    facts = await server.sight.ask(SQL_TIMEOUT_S)
    # Each WAL sender releases commits by its own copy of the setting, which shows in its priority.
    listed = {name.lower() for name in names.names}
    outdated = any(
        sender["sync_priority"] and sender["application_name"].lower() not in listed
        for sender in facts["senders"] or ()
    )
    if outdated or server.wiring is not wiring or standby_names.parse(facts["names"]) != names:
        raise PostgresError("synchronous_standby_names is not in force everywhere yet")
    server.names_proven = True
    position = "SELECT pg_current_wal_flush_lsn() - '0/0'"
    return int(await server.session.value(position, timeout=SQL_TIMEOUT_S))
