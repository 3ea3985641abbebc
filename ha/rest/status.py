"""The status that health checks and `GET /patroni` return. It is made from memory alone."""

import time
from dataclasses import asdict
from typing import Any

from ha import __version__
from ha.core import archive, permit, promises
from ha.core.local import Role, Takeover
from ha.core.state import State
from ha.core.upkeep import as_member
from ha.core.wal_files import WalFiles
from ha.etcd.fields import present
from ha.etcd.keys import PATRONI_VERSION, iso_time
from ha.rest import access, wire
from ha.rest.agent import Agent
from ha.rest.cluster import standby_role
from ha.rest.guarantee import Guarantee, Service, guarantee, strictness

ETCD_SILENT_S = 3.0  # longer than an etcd election


def permit_left(state: State, now: float) -> float:
    tenure = state.tenure
    if tenure is None or tenure.lapsed:
        return 0
    return max(0, permit.deadline(state, tenure) - now)


def etcd_reachable(state: State, now: float) -> bool:
    since = state.renewing_since
    return state.has_view and (since is None or now < since + ETCD_SILENT_S)


def last_takeover(state: State) -> Takeover | None:
    return state.takeover or state.local.memory.takeover


def guarantee_of(state: State) -> Guarantee:
    """Only the leader sees its guard, and knows its rules. The others know if it runs Patroni."""
    leader = state.name if state.tenure else state.view.leader
    if leader == state.name:
        armed = state.guard is not None and state.guard.deadline is not None
        fenced = armed or state.local.role is not Role.PRIMARY
        strict = strictness(state.settings, state.roster, state.strict, misreads=False)
        service = Service(strict, writes_wait(state), is_gated(state))
    else:
        fenced = leader in state.known and state.known[leader].is_ha
        patroni = leader in state.known and not fenced
        service = Service(strictness(state.settings, state.roster, None, misreads=patroni))
    return guarantee(state.view.sync, state.settings, leader, fenced, service)


def writes_wait(state: State) -> bool:
    return state.tenure is not None and state.tenure.writes_wait


def is_gated(state: State) -> bool:
    return state.local.gated and state.local.pid is not None


def bytes_in(files: WalFiles) -> int:
    """A history file counts as one byte, so that 0 means no file."""
    return sum(end - begin for _, begin, end in files.ranges)


def _unarchived_for(state: State, now: float) -> float | None:
    """Since `/unarchived` last grew. None on a node that does not follow it, as when it is down."""
    listed, backlog = state.view.unarchived, state.backlog
    if not state.has_view or listed - backlog.listed:
        return None
    return round(now - backlog.grew_at, 3) if listed else 0


def status_body(agent: Agent, now: float) -> dict[str, Any]:
    state, facts = agent.state, agent.server_facts
    member = as_member(state)
    body = present(
        state=member.state,
        postmaster_start_time=facts.get("postmaster_start_time"),
        role=member.role,
        server_version=facts.get("server_version"),
    )
    if xlog := _xlog(agent):
        body |= present(
            xlog=xlog,
            timeline=member.timeline or None,
            replication_state=member.replication_state,
            replication=facts.get("replication") or None,
        )
        role = standby_role(state.view, state.settings, state.name)
        if role != "replica" and state.local.role is Role.STANDBY:
            body[role] = True
    scheduled = dict(member.details.get("scheduled_restart") or {})
    scheduled.pop("postmaster_start_time", None)
    if_set = {
        "pause": state.settings.pause,
        "cluster_unlocked": state.view.leader is None,
        "failsafe_mode_is_active": _in_failsafe(state, now),
        "tags": member.details.get("tags"),
        "database_system_identifier": state.local.system_id,
        "pending_restart": member.details.get("pending_restart"),
        "pending_restart_reason": member.details.get("pending_restart_reason"),
        "scheduled_restart": scheduled,
        "watchdog_failed": state.node.watchdog_failed,
    }
    body |= {name: value for name, value in if_set.items() if value}
    body["dcs_last_seen"] = int(time.time() - (now - state.view_received)) if state.has_view else 0
    body["patroni"] = {"version": PATRONI_VERSION, "scope": agent.config.scope, "name": state.name}
    return body


def _xlog(agent: Agent) -> dict[str, Any] | None:
    """Patroni takes a member without one for unreachable, which a live primary must never seem."""
    local, facts = agent.state.local, agent.server_facts
    if local.role is Role.PRIMARY:
        return {"location": local.position or 0}
    if local.role is Role.STOPPED or local.position is None:
        return None
    return {
        "received_location": local.received or local.position,
        "replayed_location": local.replayed or 0,
        "replayed_timestamp": facts.get("replayed_timestamp"),
        "paused": bool(facts.get("paused")),
    }


def _in_failsafe(state: State, now: float) -> bool:
    if state.tenure:
        return state.renewing_since is not None and state.tenure.round_at >= state.renewing_since
    promise = state.failsafe_promise
    return promise is not None and promise.call is not None and now < promise.until


def ha_section(agent: Agent, now: float, disk: tuple[int, int] | None) -> dict[str, Any]:
    """`disk` is the free and the total bytes, if they are known."""
    state, local = agent.state, agent.state.local
    promised, takeover = guarantee_of(state), last_takeover(state)
    free, total = disk or (None, None)
    return {
        "version": __version__,
        "report": wire.fields_of(promises.report(state, now)),
        "guarantee": promised.sentence,
        "guarantee_level": promised.level,
        "strictness": promised.service.strictness,
        "strict": state.strict,
        "writes_wait": writes_wait(state),
        "gated": is_gated(state),
        "unarchived_bytes": bytes_in(state.view.unarchived),
        "unarchived_for": _unarchived_for(state, now),
        "archive_gap_bytes": bytes_in(archive.held_by_nobody(state.view)),
        "permit_left": round(permit_left(state, now), 3) if state.tenure else None,
        "blocker": asdict(state.blocker) if state.blocker else None,
        "last_takeover": _takeover(takeover) if takeover else None,
        "etcd_reachable": etcd_reachable(state, now),
        "damaged": state.view.damaged,
        "notes": agent.config.notes,
        "access": access.level(agent.config.rest),
        "disk_free": free,
        "disk_total": total,
        "slots": {
            name: max(0, (local.position or 0) - at) if at else 0
            for name, at in local.slots.items()
        },
    }


def _takeover(takeover: Takeover) -> dict[str, Any]:
    return {
        "time": iso_time(takeover.wall_time),
        "previous": takeover.previous,
        "cause": takeover.cause,
        "phases": dict(takeover.phases),
    }
