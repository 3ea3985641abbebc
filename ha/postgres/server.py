"""The local server as it is now: its process, its files, and the look that the core decides on."""

import asyncio
import logging
import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

import psutil
from psycopg.conninfo import conninfo_to_dict

from ha import clock
from ha.config.model import Address, Config, PostgresConfig
from ha.core.local import WAIT_FOREVER, Data, Local, Memory, Role, StandbyNames, Upstream
from ha.core.slots import slot_name
from ha.postgres import memory, segments, standby_names
from ha.postgres.conf import Replication, read_replication, restore_command, write_configuration
from ha.postgres.conninfo import primary_conninfo
from ha.postgres.datadir import Kind, inspect
from ha.postgres.postmaster import Postmaster, kill_leftovers
from ha.postgres.programs import PostgresError, finish
from ha.postgres.room import Room
from ha.postgres.session import Session
from ha.postgres.sight import Sight
from ha.postgres.slots import logical_failover_parameters
from ha.postgres.wal import LocalWal

log = logging.getLogger(__name__)

SQL_TIMEOUT_S = 2.0
_STANDBY_STATES = ("in archive recovery", "shut down in recovery")
_REFUSAL = re.compile("too many clients|connection slots|authentication failed|pg_hba.conf")
_ASLEEP_S = 2.0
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
        self._busy = False  # a change is under way, so the directory may be in any state
        self.names_proven = False  # every backend knows that commits must wait
        self.waiting_at: tuple[int | None, float] = None, 0  # a position, and since when
        self._on_exit = on_exit
        self._written_for: Config | None = None
        self._disk = Local(at=float("-inf"))
        self.last_look = self._disk
        self._watcher: asyncio.Task[None] | None = None
        self._looking = asyncio.Lock()
        self._complaint = ""
        self._major = 0
        self._room = Room()
        self.pin_next_start: int | None = None  # a timeline that recovery must not look beyond
        self._asleep_since: float | None = None

    @property
    def pg(self) -> PostgresConfig:
        return self.config.postgres

    @property
    def standby_names(self) -> StandbyNames | None:
        """Never empty in synchronous mode, so that a promotion needs no proof that commits wait."""
        return WAIT_FOREVER if self.config.settings.synchronous else None

    def _forget_disk(self) -> None:
        self._disk = replace(self._disk, at=float("-inf"))

    async def look(self) -> Local:
        async with self._looking:
            at = clock.now()
            if self.postmaster and not self.postmaster.alive:
                await kill_leftovers(self.pg)  # "stopped" must mean that nobody can commit
                await self.session.close()
                await self.slot_session.close()
                self.postmaster, self.sight, self.details = None, Sight(self.session), {}
                self._forget_disk()
            if self.postmaster is None and not self._busy and at > self._disk.at + _SURVEY_EVERY_S:
                await self._survey(at)
            local = replace(
                self._disk,
                at=at,
                disk_full=self._room.is_full(self.pg, at),
                memory=self.memory,
                upstream=self.wiring.upstream,
                names_written=self.wiring.names,
            )
            if self.postmaster:
                local = await self._look_inside(local, self.postmaster)
            self.last_look = local
            return local

    @asynccontextmanager
    async def changing(self) -> AsyncIterator[None]:
        if self.postmaster is None:
            async with self._looking:  # a survey under way must not see half of the change
                pass
        self._busy = True
        try:
            yield
        finally:
            self._busy = False
            self._forget_disk()

    async def _survey(self, at: float) -> None:
        try:
            found = await asyncio.to_thread(self._read_disk, at)
        except PostgresError as error:
            self._complain(str(error))
            self._disk = Local(at=at, data=Data.UNREADABLE)
            return
        if found:
            self._watch(found)
            self.names_proven = False
        elif (
            self.last_look.data is not Data.READY
        ):  # a postmaster may have died before the agent began
            await kill_leftovers(self.pg)

    def _read_disk(self, at: float) -> Postmaster | None:
        pg = self.pg
        contents = inspect(pg)
        disk = Local(at=at, data=Data[contents.kind.name], system_id=contents.system_id)
        self.memory = memory.load(pg, self.config.name)
        if contents.kind is not Kind.READY:
            self.wiring, self._disk = Wiring(), disk
            return None
        self._major = contents.major
        self.wiring = _wiring_of(pg, read_replication(pg))
        self._disk = replace(
            disk,
            timeline=max(segments.newest_timeline(pg), contents.timeline),
            was_primary=not contents.standby_signal and contents.state not in _STANDBY_STATES,
            position=contents.clean_end,
        )
        return Postmaster.find(pg)

    async def _look_inside(self, local: Local, postmaster: Postmaster) -> Local:
        pg = self.pg
        local = replace(
            local,
            pid=postmaster.pid,
            was_primary=False,
            position=None,
            stuck=_is_suspended(postmaster.pid),
        )
        try:
            local = await self.sight.look(pg, local, SQL_TIMEOUT_S)
            self._asleep_since = None
        except PostgresError as error:
            return await self._look_from_outside(local, postmaster, error)
        self._complaint = ""
        self.names_proven &= bool(self.sight.facts["names"])
        details = dict(self.details)
        if pending := self.sight.pending_restart(pg):
            details |= {"pending_restart": True, "pending_restart_reason": pending}
        if exempt := self.sight.facts["exempt"]:
            details["commits_without_standby"] = exempt
        stale = self._written_for is not self.config
        stale |= self.config.settings.synchronous and self.sight.settings["commits_overridden"]
        if local.role is Role.STANDBY:
            wanted = self.replication(self.wiring)
            stale |= self.sight.facts["conninfo"] != wanted.primary_conninfo
            stale |= wanted.standby_names not in (None, self.sight.facts["names"])
        return replace(local, details=details, stale_files=stale)

    async def _look_from_outside(
        self, local: Local, postmaster: Postmaster, error: PostgresError
    ) -> Local:
        last, pg = self.last_look, self.pg
        standby = await asyncio.to_thread(os.path.exists, pg.data_dir / "standby.signal")
        role = Role.STANDBY if standby else Role.PRIMARY
        status = await asyncio.to_thread(postmaster.status)
        refusing = (
            status == "ready"
            and not self._busy
            and await asyncio.to_thread(self._refuses, postmaster, error)
        )
        if refusing and last.refusing:
            self._complain(f"PostgreSQL refuses the agent's session: {error}")
        ready = refusing or (last.ready and (last.pid, last.role) == (local.pid, role))
        local = replace(
            local,
            role=role,
            ready=ready,
            closing=status == "stopping",
            refusing=refusing,
            timeline=max(local.timeline, last.timeline if last.pid == local.pid else 0),
            details=last.details if ready else {},
        )
        if ready or not standby or local.upstream or not self.memory.vouched:
            self._asleep_since = None
            return local
        return await self._look_at_closed_standby(local, postmaster)

    def _refuses(self, postmaster: Postmaster, error: PostgresError) -> bool:
        """A server that is full, or rejects the agent's login, is still serving others."""
        if error.__cause__ is None:  # a timeout
            return False
        # The message may be translated.
        limit = int(self.pg.parameters["max_connections"])
        return bool(_REFUSAL.search(str(error))) or postmaster.children() >= limit

    async def _look_at_closed_standby(self, local: Local, postmaster: Postmaster) -> Local:
        """With many subtransactions open, a standby takes no session until more WAL comes."""
        if not await asyncio.to_thread(postmaster.replay_sleeps):
            self._asleep_since = None
        elif self._asleep_since is None:
            self._asleep_since = local.at
        elif self.last_look.position is not None:
            return replace(self.last_look, at=local.at, memory=local.memory)
        elif local.at > self._asleep_since + _ASLEEP_S:
            end = (await (await asyncio.to_thread(LocalWal, self.pg)).past())[-1]
            return replace(
                local, timeline=end.timeline, position=end.end, detached=True, drained=True
            )
        return local

    def _complain(self, text: str) -> None:
        if text != self._complaint:
            log.warning("%s", text)
        self._complaint = text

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
        voters = wiring.names.names if wiring.names else ()
        extra = logical_failover_parameters(config, self._major, voters)
        pg = replace(config.postgres, parameters={**config.postgres.parameters, **extra})

        def write_and_note() -> None:
            write_configuration(pg, replication)
            self.wiring, self._written_for = wiring, config

        self.names_proven &= bool(replication.standby_names)
        await finish(write_and_note)

    async def launch(
        self, standby: bool, before_exec: Callable[[int], Awaitable[None]] | None = None
    ) -> None:
        pin, self.pin_next_start = self.pin_next_start, None
        timeline = pin if standby and self.wiring.upstream is None else None
        self._watch(
            await Postmaster.launch(
                self.pg, standby=standby, before_exec=before_exec, timeline=timeline
            )
        )
        self.names_proven = bool(self.wiring.names and self.wiring.names.count)

    def _watch(self, postmaster: Postmaster) -> None:
        async def report_exit() -> None:
            await postmaster.exited()
            self._on_exit()

        self.postmaster, self._asleep_since = postmaster, None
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
