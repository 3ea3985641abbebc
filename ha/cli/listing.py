"""`ha list` and `ha history`."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any
from urllib.parse import urlsplit

from ha.cli.connection import Connection
from ha.cli.output import Exit, Outcome, names, size, table
from ha.cli.strictness import guarantee_of
from ha.cli.survey import Node, Survey
from ha.config.model import Address
from ha.etcd.keys import iso_time
from ha.postgres.lsn import format_lsn
from ha.rest.cluster import standby_role

_HEADER = ("Member", "Host", "Role", "State", "TL", "Receive LSN", "Lag", "Replay LSN", "Lag")


async def show_members(connection: Connection) -> Outcome:
    return listing(await connection.survey())


def listing(survey: Survey) -> Outcome:
    request, scheduled = survey.cluster.request, None
    if request and request.scheduled_at is not None:
        at = iso_time(request.scheduled_at)
        scheduled = {"at": at, "from": request.leader, "to": request.candidate}
    promised = guarantee_of(survey)
    data = {
        "scope": survey.scope,
        "leader": survey.cluster.leader,
        "pause": survey.settings.pause,
        "scheduled_switchover": scheduled,
        "guarantee": promised.sentence,
        "guarantee_level": promised.level,
        **asdict(promised.service),
        "gone": survey.gone,
        "members": [_member(survey, node) for node in survey.nodes.values()],
        "damaged": survey.cluster.damaged,
    }
    code = Exit.OK
    if not (survey.leader and survey.leader.is_primary):
        code = Exit.FAILED
    elif promised.service.hindrances or not all(node.follows for node in survey.standbys):
        code = Exit.DEGRADED
    return Outcome(data, list(_lines(data)), code)


def _role(survey: Survey, node: Node) -> str:
    if node.name == survey.cluster.leader:
        return "standby_leader" if node.latest.role == "standby_leader" else "leader"
    if node.is_primary:
        return "primary_without_key"
    return standby_role(survey.cluster, survey.settings, node.name)


def _member(survey: Survey, node: Node) -> dict[str, Any]:
    member = node.latest
    row = {
        "name": node.name,
        "host": node.host,
        "port": urlsplit(member.conn_url).port,
        "role": _role(survey, node),
        "state": member.replication_state or member.state,
        "timeline": member.timeline or None,
        "agent": node.agent,
        "answers": node.answers,
        "error": node.error,
        "in_etcd": node.key is not None,
        "tags": node.detail(dict, "tags") or {},
        "pending_restart": bool(node.detail(bool, "pending_restart")),
        "pending_restart_reason": node.detail(dict, "pending_restart_reason") or {},
        "scheduled_restart": node.detail(str, "scheduled_restart", "schedule"),
    }
    places = {"": member.position, "receive_": member.received, "replay_": member.replayed}
    for kind, position in places.items():
        row[f"{kind}lsn"] = None if position is None else format_lsn(position)
        row[f"{kind}lag"] = survey.lag(position)
    return row


def _cells(row: dict[str, Any]) -> list[object]:
    host = Address(row["host"], row["port"]) if row["port"] else row["host"]
    state = row["state"] if row["answers"] else f"no answer (was {row['state']})"
    cells = [row["name"], host, row["role"].replace("_", " "), state, row["timeline"]]
    if row["role"] == "leader":
        return [*cells, row["lsn"], None, None, None]
    for kind in ("receive", "replay"):
        lag = row[f"{kind}_lag"]
        cells += [row[f"{kind}_lsn"], None if lag is None else size(lag)]
    return cells


def _remarks(row: dict[str, Any]) -> Iterator[str]:
    if not row["answers"]:
        yield f"does not answer: {row['error']}"
    if not row["in_etcd"]:
        yield "has no member key in etcd"
    if row["pending_restart"]:
        yield f"pending restart for {names(row['pending_restart_reason']) or 'a changed setting'}"
    if row["scheduled_restart"]:
        yield f"restart scheduled at {row['scheduled_restart']}"
    if row["tags"]:
        yield "tags " + names(
            f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in row["tags"].items()
        )


def _lines(data: dict[str, Any]) -> Iterator[str]:
    yield f"Cluster {data['scope']}"
    yield from table(_HEADER, map(_cells, data["members"]))
    yield ""
    for row in data["members"]:
        yield from (f"{row['name']}: {remark}" for remark in _remarks(row))
    if data["gone"]:
        yield f"In the roster, but gone: {names(data['gone'])}."
    if data["leader"] is None:
        yield "There is no leader. `ha why` says what the members wait for."
    if data["pause"]:
        yield "Paused: there is no automatic failover until `ha resume`."
    if plan := data["scheduled_switchover"]:
        yield f"Switchover from {plan['from']} to {plan['to'] or 'any standby'} at {plan['at']}."
    yield from data["damaged"]
    yield f"Guarantee: {data['guarantee']}"


async def show_history(connection: Connection) -> Outcome:
    history = (await connection.read()).history
    rows = [asdict(fork) | {"position": format_lsn(fork.position)} for fork in history]
    header = ("TL", "Ended at", "Reason", "Time", "New leader")
    lines = table(header, (list(row.values()) for row in rows))
    return Outcome(rows, lines if rows else ["No timeline has ended yet."])
