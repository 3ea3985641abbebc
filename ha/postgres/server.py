"""The local server as it is now: its process, its files, and the look that the core decides on."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

import psutil
from psycopg import pq
from psycopg.conninfo import conninfo_to_dict

from ha import clock
from ha.config.model import Address, Config, PostgresConfig
from ha.core.local import WAIT_FOREVER, Data, Local, Memory, Role, StandbyNames, Upstream
from ha.core.slots import slot_name
from ha.postgres import memory, segments, standby_names
from ha.postgres.conf import Replication, read_replication, restore_command, write_configuration
from ha.postgres.conninfo import local_conninfo, primary_conninfo
from ha.postgres.datadir import Kind, inspect
from ha.postgres.postmaster import Postmaster, kill_leftovers
from ha.postgres.programs import PostgresError, finish
from ha.postgres.session import Session
from ha.postgres.sight import Sight
from ha.postgres.wal import end_of_wal

log = logging.getLogger(__name__)

SQL_TIMEOUT_S = 2.0
_SURVEY_EVERY_S = 2.0  # of a stopped server, which only an operator can change


@dataclass(frozen=True, slots=True)
class Wiring:
    """The settings that the core steers."""

    upstream: Upstream | None = None
    names: StandbyNames | None = None


class Server:
    def __init__(self, config: Config, on_exit: Callable[[], None]) -> None:
        self.config = config
        self.wiring = Wiring()
        self.postmaster: Postmaster | None = None
        self.session = Session(lambda: self.pg)
        self.slot_session = Session(lambda: self.pg)  # looks must not queue behind it
        self.sight = Sight(self.session)
        self.memory = Memory()
        self.details: dict[str, Any] = {}
        self.busy = False  # a change is under way, so the directory may be in any state
        self.names_proven = False  # every backend knows that commits must wait
        self._on_exit = on_exit
        self._written_for: Config | None = None
        self._disk = Local(at=float("-inf"))
        self._last = self._disk
        self._watcher: asyncio.Task[None] | None = None
        self._looking = asyncio.Lock()
        self._complaint = ""

    @property
    def pg(self) -> PostgresConfig:
        return self.config.postgres

    @property
    def standby_names(self) -> StandbyNames | None:
        """Never empty in synchronous mode, so that a promotion needs no proof that commits wait."""
        return WAIT_FOREVER if self.config.settings.synchronous else None

    def forget_disk(self) -> None:
        self._disk = replace(self._disk, at=float("-inf"))

    async def look(self) -> Local:
        async with self._looking:
            at = clock.now()
            if self.postmaster and not self.postmaster.alive:
                await kill_leftovers(self.pg)  # "stopped" must mean that nobody can commit
                await self.session.close()
                await self.slot_session.close()
                self.postmaster, self.sight, self.details = None, Sight(self.session), {}
                self.forget_disk()
            if self.postmaster is None and not self.busy and at > self._disk.at + _SURVEY_EVERY_S:
                await self._survey(at)
            local = replace(
                self._disk,
                at=at,
                memory=self.memory,
                upstream=self.wiring.upstream,
                names_written=self.wiring.names,
            )
            if self.postmaster:
                local = await self._look_inside(local, self.postmaster)
            self._last = local
            return local

    async def _survey(self, at: float) -> None:
        pg = self.pg
        contents = await asyncio.to_thread(inspect, pg)
        disk = Local(at=at, data=Data[contents.kind.name], system_id=contents.system_id)
        self.memory = await asyncio.to_thread(memory.load, pg, self.config.name)
        self.wiring = Wiring()
        if contents.kind is Kind.READY:
            self.wiring = _wiring_of(pg, await asyncio.to_thread(read_replication, pg))
            timeline = await asyncio.to_thread(segments.newest_timeline, pg)
            disk = replace(disk, timeline=max(timeline, contents.timeline))
            if found := await asyncio.to_thread(Postmaster.find, pg):
                self._watch(found)
                self.names_proven = False
            else:
                await kill_leftovers(pg)
                was_primary = not contents.standby_signal and "recovery" not in contents.state
                clean = was_primary and contents.state == "shut down"
                position = await end_of_wal(pg) if clean else None
                disk = replace(disk, was_primary=was_primary, position=position)
        self._disk = disk

    async def _look_inside(self, local: Local, postmaster: Postmaster) -> Local:
        last, pg = self._last, self.pg
        local = replace(
            local,
            pid=postmaster.pid,
            was_primary=False,
            position=None,
            stuck=_is_suspended(postmaster.pid),
        )
        try:
            local = await self.sight.look(pg, local, SQL_TIMEOUT_S)
        except PostgresError as error:
            standby = await asyncio.to_thread((pg.data_dir / "standby.signal").exists)
            role = Role.STANDBY if standby else Role.PRIMARY
            ready = last.ready and (last.pid, last.role) == (local.pid, role)
            refusing = not self.busy and await self._refuses(error)
            return replace(
                local,
                role=role,
                ready=ready or refusing,
                refusing=refusing,
                timeline=max(local.timeline, last.timeline if last.pid == local.pid else 0),
                details=last.details if ready else {},
            )
        self._complaint = ""
        self.names_proven &= bool(self.sight.facts["names"])
        details = dict(self.details)
        if pending := self.sight.pending_restart(pg):
            details |= {"pending_restart": True, "pending_restart_reason": pending}
        stale = self._written_for is not self.config
        if local.role is Role.STANDBY:
            wanted = self.replication(self.wiring)
            stale |= self.sight.facts["conninfo"] != wanted.primary_conninfo
            stale |= wanted.standby_names not in (None, self.sight.facts["names"])
        return replace(local, details=details, stale_files=stale)

    async def _refuses(self, error: PostgresError) -> bool:
        """A server that is full, or rejects the agent's password, is still serving others."""
        if error.__cause__ is None:  # a timeout
            return False
        conninfo = await asyncio.to_thread(local_conninfo, self.pg)
        refusing = await asyncio.to_thread(pq.PGconn.ping, conninfo.encode()) == pq.Ping.OK
        if refusing and "FATAL" in str(error) and "the database system is" not in str(error):
            if str(error) != self._complaint:
                log.warning("PostgreSQL refuses the agent's session: %s", error)
            self._complaint = str(error)
        return refusing

    def replication(self, wiring: Wiring) -> Replication:
        upstream, name = wiring.upstream, self.config.name
        names = None if wiring.names is None else standby_names.render(wiring.names)
        if upstream is None or not upstream.address:
            return Replication(restore=upstream is not None, standby_names=names)
        conninfo = primary_conninfo(self.pg, name, f"postgres://{upstream.address}")
        return Replication(conninfo, slot_name(name) if upstream.use_slot else "", True, names)

    async def write(self, wiring: Wiring) -> None:
        """Durably. `wiring` is updated even if the caller is cancelled meanwhile."""
        config, replication = self.config, self.replication(wiring)

        def write_and_note() -> None:
            write_configuration(config.postgres, replication)
            self.wiring, self._written_for = wiring, config

        self.names_proven &= bool(replication.standby_names)
        await finish(write_and_note)

    async def launch(
        self, standby: bool, before_exec: Callable[[int], Awaitable[None]] | None = None
    ) -> None:
        self._watch(await Postmaster.launch(self.pg, standby=standby, before_exec=before_exec))
        self.names_proven = bool(self.wiring.names and self.wiring.names.count)

    def _watch(self, postmaster: Postmaster) -> None:
        async def report_exit() -> None:
            await postmaster.exited()
            self._on_exit()

        self.postmaster = postmaster
        self._watcher = asyncio.create_task(report_exit())


def _wiring_of(pg: PostgresConfig, replication: Replication) -> Wiring:
    text = replication.standby_names
    names = None if text is None else standby_names.parse(text)
    if replication.primary_conninfo:
        parts = conninfo_to_dict(replication.primary_conninfo)
        address = Address(str(parts.get("host", "")), int(str(parts.get("port", 5432))))
        return Wiring(Upstream(str(address), bool(replication.slot)), names)
    return Wiring(Upstream("") if replication.restore and restore_command(pg) else None, names)


def _is_suspended(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    except psutil.NoSuchProcess:
        return False
