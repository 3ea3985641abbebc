"""Quick changes to a running server. These lie on the failover path."""

import asyncio
import os
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from ha.core.actions import Follow
from ha.core.local import Role, StandbyNames
from ha.postgres import standby_names
from ha.postgres.divergence import Diverged, compare_running, lacks_wal
from ha.postgres.programs import BULK_TIMEOUT_S, PostgresError
from ha.postgres.server import SQL_TIMEOUT_S, Server, Wiring
from ha.postgres.session import Session
from ha.postgres.sight import Facts, blocked_by_query, receiver_gone

_POLL_S = 0.003
_SETTLE_TIMEOUT_S = 5.0
_END_QUERIES = """
SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity
WHERE backend_type = 'client backend' AND state <> 'idle' AND pid <> pg_backend_pid()
"""


@asynccontextmanager
async def _within(seconds: float, what: str) -> AsyncIterator[None]:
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
    async with _within(_SETTLE_TIMEOUT_S, "PostgreSQL did not take up its new configuration"):
        while True:
            facts = await server.sight.ask(SQL_TIMEOUT_S)
            named = wanted.standby_names in (None, facts["names"])
            if named and facts["conninfo"] == wanted.primary_conninfo:
                return facts
            await asyncio.sleep(_POLL_S)


async def detach(server: Server) -> None:
    """A reload alone leaves the WAL receiver running for as long as replay waits on a query."""
    facts = await rewire(server, Wiring(None, server.standby_names))
    async with _within(_SETTLE_TIMEOUT_S, "the WAL receiver did not stop"):
        while True:
            if facts["receiver"]:
                with suppress(ProcessLookupError):
                    os.kill(facts["receiver"], signal.SIGTERM)
            if facts["paused"]:
                await server.session.query("SELECT pg_wal_replay_resume()", timeout=SQL_TIMEOUT_S)
            if blocked_by_query(facts):
                await server.session.query(_END_QUERIES, timeout=SQL_TIMEOUT_S)
            if receiver_gone(facts):
                return
            await asyncio.sleep(_POLL_S)
            facts = await server.sight.ask(SQL_TIMEOUT_S)


async def follow(server: Server, action: Follow) -> int:
    pg, url = server.pg, action.source.conn_url
    attached = server.wiring.upstream == action.upstream
    if server.wiring.upstream and not attached:
        await detach(server)
    async with _within(_SETTLE_TIMEOUT_S, "this node could not be compared with its source"):
        while True:
            local = await server.look()
            if local.role is not Role.STANDBY or local.position is None:
                raise PostgresError("PostgreSQL is not a running standby")
            source, diverged = await compare_running(pg, url, local.timeline, local.position)
            if not diverged:
                break
            # A standby may be about to be promoted, and unreplayed WAL may be half a record.
            if source.is_primary and (local.drained or attached):
                raise Diverged(f"this node holds WAL that {action.source.name} does not")
            await asyncio.sleep(5 * _POLL_S)
    stranded = attached and local.drained and not local.streaming and not local.restoring
    if stranded and source.is_primary and await lacks_wal(pg, url, source, local.position):
        raise Diverged(f"{action.source.name} no longer has the WAL that this node needs", True)
    if not attached:
        await rewire(server, Wiring(action.upstream, server.standby_names))
    return source.past[-1].end


async def promote(server: Server, names: StandbyNames | None) -> None:
    facts = await rewire(server, Wiring(None, names))
    if facts["recovery"]:
        promotion = "SELECT pg_wal_replay_resume(), pg_promote(false)"
        await server.session.query(promotion, timeout=SQL_TIMEOUT_S)
    async with _within(server.config.settings.retry_timeout, "PostgreSQL was not promoted"):
        while await server.session.value("SELECT pg_is_in_recovery()", timeout=SQL_TIMEOUT_S):
            await asyncio.sleep(_POLL_S)


async def set_names(server: Server, names: StandbyNames | None) -> None:
    await rewire(server, replace(server.wiring, names=names))


async def checkpoint(server: Server, timeout: float) -> None:
    session = Session(lambda: server.pg)  # looks must not queue behind it
    try:
        await session.query("CHECKPOINT", timeout=timeout)
    finally:
        await session.close()


async def prove(server: Server, names: StandbyNames) -> int:
    """Backends learn that commits must wait from the checkpointer, and SQL cannot show when."""
    wiring = server.wiring
    if not server.names_proven:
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
