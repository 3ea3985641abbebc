"""The body of `GET /metrics`, in Prometheus' text format."""

from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

from ha.core.archive import held_by_nobody
from ha.core.state import State
from ha.etcd.keys import PATRONI_VERSION
from ha.rest import status
from ha.rest.agent import Agent
from ha.rest.guarantee import Level

# The position of a state is its value in `patroni_postgres_state`.
_STATES = (
    "initializing new cluster",
    "initdb failed",
    "running custom bootstrap script",
    "custom bootstrap failed",
    "creating replica",
    "running",
    "starting",
    "starting after custom bootstrap",
    "start failed",
    "restarting",
    "restart failed",
    "stopping",
    "stopped",
    "stop failed",
    "crashed",
)
_COUNTERS = {f"patroni_xlog_{kind}location" for kind in ("", "received_", "replayed_")}
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def metrics_body(agent: Agent, now: float) -> str:
    state = agent.state
    node = (
        f'scope="{agent.config.scope.translate(_ESCAPES)}",name="{state.name.translate(_ESCAPES)}"'
    )
    lines: list[str] = []

    def add(name: str, meaning: str, samples: Mapping[str, float]) -> None:
        lines.append(f"# HELP {name} {meaning}")
        lines.append(f"# TYPE {name} {'counter' if name in _COUNTERS else 'gauge'}")
        lines.extend(f"{name}{{{node}{labels}}} {value + 0}" for labels, value in samples.items())

    for name, value, meaning in _patroni_metrics(status.status_body(agent, now)):
        add(f"patroni_{name}", meaning, {"": value or 0})
    left = round(status.permit_left(state, now), 3)
    add("ha_permit_left_seconds", "How much longer this node may take writes.", {"": left})
    in_force = status.guarantee_of(state).level
    levels = {f',level="{level}"': level is in_force for level in Level}
    add("ha_guarantee", "1 for the level of guarantee in force.", levels)
    for name, value, meaning in _durability_metrics(state):
        add(f"ha_{name}", meaning, {"": value})
    takeover = status.last_takeover(state)
    phases = {f',phase="{phase}"': s for phase, s in (takeover.phases if takeover else {}).items()}
    add("ha_failover_phase_seconds", "The phases of this node's last takeover.", phases)
    return "\n".join(lines) + "\n"


def _durability_metrics(state: State) -> Iterator[tuple[str, float, str]]:
    listed, gap = map(status.bytes_in, (state.view.unarchived, held_by_nobody(state.view)))
    yield from (
        ("strict", state.strict, "1 if this node, as the primary, never commits to one disk."),
        ("writes_wait", status.writes_wait(state), "1 while writes lack a standby to confirm."),
        ("gated", status.is_gated(state), "1 while clients are kept out of this node."),
        ("unarchived_bytes", listed, "WAL that earlier primaries left unarchived."),
        ("archive_gap_bytes", gap, "The unarchived WAL that no running member holds."),
    )


def _patroni_metrics(body: Mapping[str, Any]) -> Iterator[tuple[str, float | None, str]]:
    xlog, state, source = body.get("xlog", {}), body["state"], body.get("replication_state")
    version = int("".join(part.zfill(2) for part in PATRONI_VERSION.split(".")))
    started, replayed = body.get("postmaster_start_time"), xlog.get("replayed_timestamp")
    yield from (
        ("version", version, "The Patroni version that this agent is compatible with."),
        ("postgres_running", state == "running", "1 while PostgreSQL runs."),
        ("postmaster_start_time", _epoch(started), "When PostgreSQL started."),
        ("primary", body["role"] == "primary", "1 on a primary."),
        ("replica", body["role"] == "replica", "1 on a standby."),
        ("standby_leader", 0, "Always 0: standby clusters are not supported."),
        ("sync_standby", body.get("sync_standby"), "1 on a synchronous standby."),
        ("quorum_standby", body.get("quorum_standby"), "1 on a voter in quorum mode."),
        ("xlog_location", xlog.get("location"), "A primary's WAL position."),
        ("xlog_received_location", xlog.get("received_location"), "WAL received by a standby."),
        ("xlog_replayed_location", xlog.get("replayed_location"), "WAL replayed by a standby."),
        ("xlog_replayed_timestamp", _epoch(replayed), "When the last replayed commit was made."),
        ("xlog_paused", xlog.get("paused"), "1 while replay is paused."),
        ("postgres_streaming", source == "streaming", "1 while a standby streams."),
        ("postgres_in_archive_recovery", source == "in archive recovery", "1 while it restores."),
        ("postgres_server_version", body.get("server_version"), "PostgreSQL's version number."),
        ("postgres_timeline", body.get("timeline"), "PostgreSQL's timeline."),
        ("postgres_state", _STATES.index(state), "5 running, 6 starting, 12 stopped, and so on."),
        ("cluster_unlocked", body.get("cluster_unlocked"), "1 while there is no leader key."),
        ("failsafe_mode_is_active", body.get("failsafe_mode_is_active"), "1 in failsafe mode."),
        ("dcs_last_seen", body["dcs_last_seen"], "When etcd last answered a read."),
        ("pending_restart", body.get("pending_restart"), "1 if a setting awaits a restart."),
        ("is_paused", body.get("pause"), "1 while the cluster is paused."),
    )


def _epoch(moment: object) -> float:
    return datetime.fromisoformat(str(moment)).timestamp() if moment else 0
