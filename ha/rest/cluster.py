"""The body of `GET /cluster`."""

from typing import Any
from urllib.parse import urlsplit

from ha.config import settings_from
from ha.core.cluster import Cluster, Member
from ha.core.settings import Settings, SyncMode
from ha.etcd.fields import present
from ha.etcd.keys import iso_time
from ha.postgres.lsn import format_lsn

_SHOWN = ("pending_restart", "pending_restart_reason", "scheduled_restart", "tags")


def cluster_body(cluster: Cluster, scope: str) -> dict[str, Any]:
    settings, _ = settings_from(cluster.config)
    members = [cluster.members[name] for name in sorted(cluster.members)]
    body: dict[str, Any] = {"members": [_row(cluster, settings, member) for member in members]}
    if settings.pause:
        body["pause"] = True
    if (request := cluster.request) and request.scheduled_at is not None:
        parties = present(**{"from": request.leader, "to": request.candidate})
        body["scheduled_switchover"] = {"at": iso_time(request.scheduled_at), **parties}
    return body | {"scope": scope}


def standby_role(cluster: Cluster, settings: Settings, name: str) -> str:
    if not settings.synchronous or cluster.sync is None or name not in cluster.sync.voters:
        return "replica"
    return "quorum_standby" if settings.sync_mode is SyncMode.QUORUM else "sync_standby"


def _row(cluster: Cluster, settings: Settings, member: Member) -> dict[str, Any]:
    leads, address = member.name == cluster.leader, urlsplit(member.conn_url)
    row = present(
        name=member.name,
        role="leader" if leads else standby_role(cluster, settings, member.name),
        state=member.state if leads else member.replication_state or member.state,
        api_url=member.api_url,
        host=address.hostname,
        port=address.port,
        timeline=member.timeline or None,
        **{name: member.details.get(name) for name in _SHOWN},
    )
    if not leads:
        positions = {"receive_": member.received, "replay_": member.replayed, "": member.position}
        for kind, at in positions.items():
            row[f"{kind}lag"] = max(0, cluster.status.position - at) if at else "unknown"
            row[f"{kind}lsn"] = format_lsn(at) if at else "unknown"
    return row
