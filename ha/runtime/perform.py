"""Carries out one action of the core, through the adapter that it belongs to."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from ha.core import actions as do
from ha.core.events import Event, Granted
from ha.etcd.client import LeaseGone
from ha.etcd.store import Store
from ha.postgres import lifecycle, memory, steering
from ha.postgres.aside import move_aside
from ha.postgres.bootstrap import initialize
from ha.postgres.clone import clone
from ha.postgres.conninfo import write_pgpass
from ha.postgres.forks import make_room
from ha.postgres.programs import BULK_TIMEOUT_S, PostgresError, finish, run
from ha.postgres.server import Server, Wiring
from ha.postgres.slots import keep_slots
from ha.rest.peers import Peers
from ha.runtime.callbacks import Callbacks
from ha.runtime.fence import Fence

log = logging.getLogger(__name__)

_CHECKPOINT_DELAY_S = 0.3  # the first commits after a promotion get the disk to themselves


@dataclass
class Performer:
    store: Store
    peers: Peers
    fence: Fence
    server: Server
    tell: Callable[[Event], None]
    callbacks: Callbacks = field(default_factory=Callbacks)

    def __post_init__(self) -> None:
        self._checkpoint: asyncio.Task[None] | None = None

    async def perform(self, action: do.Action) -> object:
        server, timeout = self.server, self.server.config.settings.retry_timeout
        match action:
            case do.SendHeartbeat():
                await self.peers.heartbeat(action)
            case do.Arm():
                return await self.fence.arm(action.deadline, action.pid)
            case do.Look():
                return await server.look()
            case do.Read():
                return await self.store.read(timeout)
            case do.Write():
                return await self.store.write(action.expect, action.changes, timeout)
            case do.Renew():
                return await self._renew(action, timeout)
            case do.Revoke():
                await self.store.client.revoke(action.lease, timeout)
            case do.Poll():
                return await self.peers.poll(action)
            case do.CallFailsafe():
                return await self.peers.failsafe(action)
            case do.Disarm():
                return await self.fence.disarm(server_runs=server.postmaster is not None)
            case do.Prove():
                return await steering.prove(server, action.names)
            case do.MakeRoom():
                await asyncio.to_thread(make_room, server.pg)
            case do.KeepSlots():
                await keep_slots(server.slot_session, server.config, action)
            case do.Remember():
                await finish(memory.save, server.pg, server.config.name, action.memory)
                server.memory = action.memory
            case do.Change():
                async with server.changing():
                    return await self._change(action)
        return None

    async def _renew(self, action: do.Renew, timeout: float) -> Granted:
        client = self.store.client
        if action.lease is not None:
            with suppress(LeaseGone):
                ttl = await client.keep_alive(action.lease, timeout)
                return Granted(action.lease, min(ttl, action.ttl))
        return Granted(await client.grant(int(action.ttl), timeout), action.ttl)

    async def _change(self, action: do.Change) -> object:
        server = self.server
        match action:
            case do.Detach():
                await steering.detach(server)
            case do.Follow():
                return await steering.follow(server, action)
            case do.Promote():
                server.details["checkpoint_after_promote"] = False
                if self._checkpoint:
                    self._checkpoint.cancel()
                self._checkpoint = asyncio.create_task(self._checkpoint_for_rewind())
                await steering.promote(server, action.names)
            case do.SetNames():
                await steering.set_names(server, action.names)
            case do.Reload():
                await self._reload()
            case do.PrePromote():
                await run(server.pg.pre_promote, timeout_s=BULK_TIMEOUT_S)
            case do.Stop():
                await lifecycle.stop(server, action)
            case do.StartStandby():
                upstream = None if action.detached else server.wiring.upstream
                await lifecycle.start_standby(server, Wiring(upstream, server.standby_names))
            case do.StartPrimary():
                await self._start_primary(action)
            case do.Rejoin():
                await lifecycle.rejoin(server, action)
            case do.Initialize():
                await initialize(server.config)
            case do.Clone():
                await finish(memory.withdraw_voucher, server.pg)
                await clone(server.config, action.source.conn_url if action.source else None)
                await finish(memory.withdraw_voucher, server.pg)  # a plain copy may bring one
            case do.MoveAside():
                await finish(lambda: log.info("moved to %s", move_aside(server.pg, "replaced")))
        return None

    async def _start_primary(self, action: do.StartPrimary) -> None:
        async def arm(pid: int) -> None:
            if action.deadline is not None:
                guarded = await self.fence.arm(action.deadline, pid)
                self.tell(guarded)
                if guarded.fired:
                    raise PostgresError("the permit ran out before PostgreSQL could start")

        await lifecycle.start_primary(self.server, action.names, arm)

    async def _reload(self) -> None:
        server = self.server
        standby = server.sight.facts.get("recovery")
        names = server.standby_names if standby else server.wiring.names
        await finish(write_pgpass, server.pg)
        await steering.rewire(server, Wiring(server.wiring.upstream if standby else None, names))

    async def _checkpoint_for_rewind(self) -> None:
        """Patroni, and pg_rewind before 16, rewind only from a checkpoint on the new timeline."""
        server, details = self.server, self.server.details
        promoted = False
        while server.details is details and details:  # until it is done, or the server has stopped
            await asyncio.sleep(_CHECKPOINT_DELAY_S)
            with suppress(PostgresError):
                if promoted:
                    await steering.checkpoint(server, BULK_TIMEOUT_S)
                    details.clear()
                promoted = server.sight.facts.get("recovery") is False
