"""The actions on PostgreSQL, as generators of delays. They can be cut short at any `yield`."""

from __future__ import annotations

from collections.abc import Callable, Generator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ha.core import actions
from ha.core.cluster import Member
from ha.core.events import Damage, Failed
from ha.core.local import NO_WAIT, WAIT_FOREVER, Data, Memory, Role
from ha.core.promises import address_of, report
from lab.simulator.postgres import Postgres
from lab.simulator.wal import Wal

if TYPE_CHECKING:
    from lab.simulator.agent import Agent

Steps = Generator[float, None, object]
CONNECT_TIMEOUT = 1.0
UNREACHABLE = Failed("the source does not answer")
NOT_RUNNING = Failed("PostgreSQL does not answer")


def _connect(server: Postgres, member: Member) -> Generator[float, None, Postgres | None]:
    source = server.world.by_address[address_of(member.conn_url)].postgres
    reachable = server.world.network.connects(server.host, source.host) and not source.hung
    yield 0.01 if reachable else CONNECT_TIMEOUT
    return source if reachable and source.serving and not source.closing else None


def _start_standby(agent: Agent, server: Postgres) -> object:
    if server.pid is not None or server.data is not Data.READY:
        return Failed("PostgreSQL cannot start")
    server.in_recovery = True
    server.start(server.world.new_id(), WAIT_FOREVER if agent.state.settings.synchronous else None)
    return None


def _mismatch(source: Postgres) -> Failed:
    damage = Damage.DIVERGED if source.role is Role.PRIMARY else None
    return Failed("its WAL is not a prefix of the source's", damage)


def initialize(agent: Agent, server: Postgres, action: actions.Initialize) -> Steps:
    server.data = Data.INCOMPLETE
    yield 0.1
    identity = server.world.new_id()
    server.data, server.system_id, server.clean = Data.READY, str(identity), True
    server.wal = Wal((), 1001).forked(identity)
    return None


def clone(agent: Agent, server: Postgres, action: actions.Clone) -> Steps:
    server.data = Data.INCOMPLETE
    yield 0.1
    source = (yield from _connect(server, action.source)) if action.source else None
    server.erase()
    if source is None:
        return UNREACHABLE
    server.data, server.system_id, server.wal = Data.READY, source.system_id, source.wal
    server.in_recovery = True
    return None


def move_aside(agent: Agent, server: Postgres, action: actions.MoveAside) -> Steps:
    yield 0.01
    server.erase()
    return None


def start_standby(agent: Agent, server: Postgres, action: actions.StartStandby) -> Steps:
    yield 0.01
    if action.detached:
        server.attach(None)
    server.gated = action.gated
    return _start_standby(agent, server)


def start_primary(agent: Agent, server: Postgres, action: actions.StartPrimary) -> Steps:
    yield 0.01
    pid = server.world.new_id()
    if action.deadline is not None:
        agent.tell(server.host.arm(action.deadline, pid))
        if server.host.guard.fired or action.deadline <= server.host.clock():
            return Failed("the permit ran out")
    server.host.paused_fence = action.deadline is None
    server.gated = action.gated
    server.start(pid, action.names)
    return None


def rejoin(agent: Agent, server: Postgres, action: actions.Rejoin) -> Steps:
    source = yield from _connect(server, action.leader)
    if source is None:
        return UNREACHABLE
    if not source.wal.holds(server.wal):
        if not action.may_rewind or source.role is not Role.PRIMARY:
            return _mismatch(source)
        server.memory = replace(server.memory, vouched=False)
        yield 0.05
        server.data, wal = Data.INCOMPLETE, source.wal
        yield 0.1
        server.data, server.wal, server.in_recovery = Data.READY, wal, True
    server.attach(action.upstream)
    server.gated = False
    return _start_standby(agent, server)


def follow(agent: Agent, server: Postgres, action: actions.Follow) -> Steps:
    yield 0.005
    if action.proven:
        server.attach(action.upstream)
        return None
    if server.upstream != action.upstream:
        server.attach(None)
    source = yield from _connect(server, action.source)
    if source is None:
        return UNREACHABLE
    if not server.serving:
        return NOT_RUNNING
    if not source.wal.holds(server.wal):
        return _mismatch(source)
    server.upstream, position = action.upstream, source.position()
    server.receive()
    yield 0.005
    return position


def detach(agent: Agent, server: Postgres, action: actions.Detach) -> Steps:
    yield 0.02
    server.attach(None)
    return None if server.serving else NOT_RUNNING


def pre_promote(agent: Agent, server: Postgres, action: actions.PrePromote) -> Steps:
    yield 0.1
    return None


def promote(agent: Agent, server: Postgres, action: actions.Promote) -> Steps:
    yield 0.005
    if not server.serving:
        return NOT_RUNNING
    server.attach(None)
    server.set_names(action.names)
    pid, server.gated = server.pid, action.gated

    def leave_recovery() -> None:  # once asked, PostgreSQL needs no agent for it
        if server.pid == pid and server.in_recovery and not server.closing:
            server.in_recovery, server.names_obeyed = False, server.names or NO_WAIT
            server.wal = server.wal.forked(server.world.new_id())
            server.begin_reign()

    server.world.loop.after(0.04, leave_recovery)
    yield 0.09
    return None if server.role is Role.PRIMARY else NOT_RUNNING


def set_names(agent: Agent, server: Postgres, action: actions.SetNames) -> Steps:
    yield 0.005
    server.set_names(action.names)
    yield 0.005
    return None if server.serving else NOT_RUNNING


def admit(agent: Agent, server: Postgres, action: actions.Admit) -> Steps:
    yield 0.005
    server.gated = False
    return None if server.serving else NOT_RUNNING


def identify(agent: Agent, server: Postgres, action: actions.Identify) -> Steps:
    yield 0.001
    return report(agent.state, server.host.clock())


def reach(agent: Agent, server: Postgres, action: actions.Reach) -> Steps:
    other = server.world.hosts[action.name]
    answers = server.world.network.connects(server.host, other) and other.postgres.serving
    yield 0.001 if answers else action.timeout
    return answers


def stop(agent: Agent, server: Postgres, action: actions.Stop) -> Steps:
    while server.unstoppable:
        yield 0.5
    yield 0.05 if action.planned else 0.002
    if action.grace and server.pid is not None:
        server.closing = True
        yield action.grace if server.hung else 0.03
        if server.serving and not server.in_recovery:
            server.wal, server.clean = server.wal.appended(), True
            server.world.replicate()
    server.kill()
    return None


def prove(agent: Agent, server: Postgres, action: actions.Prove) -> Steps:
    yield 0.01
    while server.serving and server.names == action.names != server.names_obeyed:
        yield 0.05
    return server.wal.end if server.serving and server.names == action.names else NOT_RUNNING


def remember(agent: Agent, server: Postgres, action: actions.Remember) -> Steps:
    yield 0.0005
    server.memory = action.memory if server.data is Data.READY else Memory()
    return None


def look(agent: Agent, server: Postgres, action: actions.Look) -> Steps:
    local = server.look(server.host.clock())
    yield 0.5 if server.hung else 0.0005
    return local


def arm(agent: Agent, server: Postgres, action: actions.Arm) -> Steps:
    yield 0.0002
    return server.host.arm(action.deadline, action.pid)


def disarm(agent: Agent, server: Postgres, action: actions.Disarm) -> Steps:
    yield 0.0002
    return server.host.disarm(agent.state.settings.pause)


def no_effect(agent: Agent, server: Postgres, action: actions.Action) -> Steps:
    yield 0.0005
    return None


STEPS: dict[type, Callable[[Agent, Postgres, Any], Steps]] = {
    actions.Initialize: initialize,
    actions.Clone: clone,
    actions.MoveAside: move_aside,
    actions.StartStandby: start_standby,
    actions.StartPrimary: start_primary,
    actions.Rejoin: rejoin,
    actions.Follow: follow,
    actions.Detach: detach,
    actions.PrePromote: pre_promote,
    actions.Promote: promote,
    actions.SetNames: set_names,
    actions.Admit: admit,
    actions.Identify: identify,
    actions.Reach: reach,
    actions.Stop: stop,
    actions.Prove: prove,
    actions.Remember: remember,
    actions.Look: look,
    actions.Arm: arm,
    actions.Disarm: disarm,
    actions.Reload: no_effect,
    actions.KeepSlots: no_effect,
    actions.MakeRoom: no_effect,
}
