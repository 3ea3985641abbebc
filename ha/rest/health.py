"""The checks that load balancers and orchestrators poll."""

import re
from collections.abc import Mapping

from ha.config.values import MEGABYTES
from ha.core.follower import current_leader
from ha.core.local import Role
from ha.core.state import State
from ha.core.upkeep import activity
from ha.rest.cluster import standby_role
from ha.rest.status import permit_left

ADRIFT_LIMIT_S = 5.0

_STANDBY_PATHS = {
    "/sync": "sync_standby",
    "/synchronous": "sync_standby",
    "/quorum": "quorum_standby",
    "/async": "replica",
    "/asynchronous": "replica",
    "/read-only-sync": "sync_standby",
    "/read-only-synchronous": "sync_standby",
    "/read-only-quorum": "quorum_standby",
}

Query = Mapping[str, str]


def is_leader(state: State, now: float) -> bool:
    if state.settings.pause:
        return state.view.leader == state.name
    return state.tenure is not None and not state.tenure.ending and permit_left(state, now) > 0


def is_primary(state: State, now: float) -> bool:
    return is_leader(state, now) and _runs_as(state, Role.PRIMARY)


def is_alive(state: State, decided_at: float, now: float) -> bool:
    allowed = state.settings.ttl * (1 if state.local.role is Role.PRIMARY else 2)
    return state.settings.pause or now < decided_at + allowed


def is_ready(state: State, query: Query, now: float) -> bool:
    if is_leader(state, now):
        return True
    local = state.local
    reached = local.received if query.get("mode") == "write" else local.replayed
    limit = _lag_limit(query, state.settings.maximum_lag_on_failover)
    return _runs_as(state, Role.STANDBY) and local.streaming and _lag(state, reached) <= limit


class Health:
    """Remembers since when a standby has had a leader to stream from, and has not."""

    def __init__(self) -> None:
        self._adrift_since: float | None = None

    def note(self, state: State, now: float) -> None:
        local, leader = state.local, current_leader(state, now)
        served = leader is not None and leader.serves
        if not served or local.streaming or not (local.upstream and local.upstream.address):
            self._adrift_since = None
        elif self._adrift_since is None:
            self._adrift_since = now

    def passes(self, state: State, path: str, query: Query, now: float) -> bool:
        """Paths match as loosely as in Patroni, so that any existing check keeps working."""
        if "standby-leader" in path or "standby_leader" in path:
            return False
        if "leader" in path:
            return is_leader(state, now)
        if path == "/" or any(word in path for word in ("primary", "master", "read-write")):
            return is_primary(state, now)
        return self._suits(state, path, query, now) and _has_tags(state, query)

    def _suits(self, state: State, path: str, query: Query, now: float) -> bool:
        if "replica" in path:
            return self._is_replica(state, query, now)
        if "read-only" in path and "sync" not in path and "quorum" not in path:
            return is_primary(state, now) or self._is_replica(state, query, now)
        if "health" in path:
            return activity(state) == "running"
        if path not in _STANDBY_PATHS:
            return False
        if "read-only" in path and is_primary(state, now):
            return True
        role = standby_role(state.view, state.settings, state.name)
        return (
            state.has_view and role == _STANDBY_PATHS[path] and self._is_replica(state, query, now)
        )

    def _is_replica(self, state: State, query: Query, now: float) -> bool:
        self.note(state, now)
        adrift = self._adrift_since is not None and now >= self._adrift_since + ADRIFT_LIMIT_S
        return (
            _runs_as(state, Role.STANDBY)
            and not (adrift or state.damage or state.node.tags.noloadbalance)
            and _lag(state, state.local.replayed) <= _lag_limit(query, float("inf"))
        )


def _runs_as(state: State, role: Role) -> bool:
    return state.local.role is role and activity(state) == "running" and not state.local.gated


def _lag(state: State, reached: int | None) -> int:
    return max(state.view.status.position, state.local.received or 0) - (reached or 0)


def _lag_limit(query: Query, default: float) -> float:
    match = re.fullmatch(r"(\d{1,20}(?:\.\d{1,20})?) *([kMGT]?B)?", query.get("lag", "").strip())
    return float(match[1]) * MEGABYTES[match[2] or "B"] * 2**20 if match else default


def _has_tags(state: State, query: Query) -> bool:
    tags = state.node.details.get("tags") or {}
    for key, wanted in query.items():
        if key.startswith("tag_"):
            tag = tags.get(key.removeprefix("tag_"))
            if tag is None or wanted != (tag if isinstance(tag, str) else str(tag).lower()):
                return False
    return True
