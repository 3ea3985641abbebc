"""`ha why`: the last failover, or what holds up the next."""

import asyncio
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from ha.cli.connection import ETCD_TIMEOUT_S, Connection, NoAnswer
from ha.cli.output import Exit, Outcome, names, table, without_login
from ha.cli.survey import Node, Survey, dig
from ha.config import load
from ha.core.cluster import Cluster
from ha.errors import HaError
from ha.etcd.errors import EtcdError
from ha.etcd.fields import url
from ha.postgres import memory
from ha.postgres.lsn import format_lsn

_PHASES = {
    "detect": "since the last heartbeat",
    "seal": "asking the others, fixing their positions, replaying WAL",
    "acquire": "taking the leader key",
    "promote": "promoting PostgreSQL",
}


async def why(connection: Connection, urls: Sequence[str]) -> Outcome:
    rest = connection.config.rest
    seeds = [*urls, *([rest.api_url] if rest else [])]
    (cluster, error), found = await asyncio.gather(
        _read(connection), asyncio.gather(*(_known_to(connection, seed) for seed in seeds))
    )
    others = {} if cluster.leader else _remembered(connection)
    for members in found:
        others |= members
    survey = await connection.survey_of(cluster, others)
    named = {node.api_url for node in survey.nodes.values()}
    # An address that gave no name stays in the report only if no member is known to have it.
    nodes = dict(survey.nodes)
    for seed, members in zip(seeds, found, strict=True):
        if not members and seed not in named:
            nodes[seed] = Node(without_login(seed), seed, error="it gave no status")
    return explain(replace(survey, nodes=nodes, etcd_error=error))


async def _read(connection: Connection) -> tuple[Cluster, str | None]:
    if not connection.config.etcd.urls:
        return Cluster(), "no configuration names it"
    try:
        return await connection.store.read(ETCD_TIMEOUT_S), None
    except EtcdError as error:
        return Cluster(), str(error)


async def _known_to(connection: Connection, api_url: str) -> dict[str, str]:
    """The member at this address, and those in its copy of `/failsafe`."""
    members: dict[str, str] = {}

    async def read_failsafe() -> None:
        with suppress(NoAnswer, ValueError):
            reply = await connection.request("GET", api_url, "failsafe")
            if reply.status == 200:
                members.update({name: url(at, name) for name, at in reply.document().items()})

    node, _ = await asyncio.gather(connection.ask(Node("", api_url)), read_failsafe())
    return members | {node.name: api_url} if node.answers else {}


def _remembered(connection: Connection) -> dict[str, str]:
    """Empty unless the file is a node's own and this user may read its disk."""
    try:
        config = load(connection.path, os.environ).resolve(None)
        return dict(memory.load(config.postgres, config.name).members)
    except (HaError, OSError):
        return {}


def explain(survey: Survey) -> Outcome:
    primaries = [node for node in survey.nodes.values() if node.is_primary]
    leader = survey.leader if survey.leader in primaries else None
    if survey.etcd_error and len(primaries) == 1:
        leader = primaries[0]
    fork = survey.cluster.history[-1] if survey.cluster.history else None
    data = {
        "leader": leader and leader.name,
        "leader_key": survey.cluster.leader,
        "primaries": [node.name for node in primaries],
        "etcd_error": survey.etcd_error,
        "pause": survey.settings.pause,
        "writes_wait": bool(leader and leader.writes_wait),
        "gated": bool(leader and leader.gated),
        "strict_suspended": survey.roster.suspended,
        "last_takeover": leader and _takeover(leader),
        "last_timeline": fork and asdict(fork) | {"position": format_lsn(fork.position)},
        "members": [_member(node) for node in survey.nodes.values()],
        "damaged": survey.cluster.damaged,
    }
    if leader and len(primaries) == 1:
        code = Exit.DEGRADED if survey.etcd_error else Exit.OK
    elif survey.etcd_error and not any(node.answers for node in survey.nodes.values()):
        code = Exit.UNKNOWN
    else:
        code = Exit.FAILED
    return Outcome(data, [*_situation(data), *_past(data), *_waiting(data)], code)


def _takeover(leader: Node) -> dict[str, Any] | None:
    takeover = leader.own(dict, "last_takeover")
    if not takeover:
        return None
    phases = dig(takeover, dict, "phases") or {}
    order = [*(name for name in _PHASES if name in phases), *sorted(phases.keys() - _PHASES.keys())]
    return {
        **{key: dig(takeover, str, key) for key in ("time", "previous", "cause")},
        "phases": {name: dig(phases, float, name) or 0.0 for name in order},
        "self_reported": True,
    }


def _member(node: Node) -> dict[str, Any]:
    member = node.latest
    blocker = {key: node.own(str, "blocker", key) for key in ("reason", "override", "loses")}
    return {
        "name": node.name,
        "answers": node.answers,
        "error": node.error,
        "agent": node.agent,
        "role": member.role,
        "state": member.replication_state or member.state,
        "timeline": member.timeline or None,
        "lsn": None if member.position is None else format_lsn(member.position),
        "permit_left": node.own(float, "permit_left"),
        "etcd_reachable": node.own(bool, "etcd_reachable"),
        "blocker": blocker if blocker["reason"] else None,
    }


def _situation(data: dict[str, Any]) -> Iterator[str]:
    if data["etcd_error"]:
        yield f"etcd was not read: {data['etcd_error']}"
    if len(data["primaries"]) > 1:
        yield f"More than one member says that it is a primary: {names(data['primaries'])}."
    if data["leader"]:
        yield f"{data['leader']} is the leader."
    elif data["leader_key"]:
        yield f"The leader key names {data['leader_key']}, which does not answer as a primary."
    elif not data["etcd_error"]:
        yield "There is no leader."
    elif not data["primaries"]:
        yield "No member answers as a primary. Name more members with --url."
    if data["writes_wait"]:
        yield "Its writes wait for a standby. Bring one back, or use the override below."
    if data["gated"]:
        yield "It keeps clients out until a voter holds all of its WAL."
    if data["strict_suspended"]:
        yield "`ha failover` has suspended strict mode (auto) until a voter returns."
    if data["pause"]:
        yield "The cluster is paused: there is no automatic failover until `ha resume`."
    yield from data["damaged"]


def _past(data: dict[str, Any]) -> Iterator[str]:
    takeover, fork = data["last_takeover"], data["last_timeline"]
    if takeover:
        previous = f" from {takeover['previous']}" if takeover["previous"] else ""
        yield f"It took over{previous} at {takeover['time']}, because {takeover['cause']}."
        phases = takeover["phases"]
        rows = [(name, f"{took:.3f}", _PHASES.get(name)) for name, took in phases.items()]
        rows.append(("total", f"{sum(phases.values()):.3f}", None))
        yield ""
        yield from table(("Phase", "Seconds", f"(self-reported by {data['leader']})"), rows)
        yield ""
    elif data["leader"]:
        yield "It has no record of a takeover: it has led from the start, or did so under Patroni."
    if fork:
        when = f" ({fork['time']})" if fork["time"] else ""
        then = f", and {fork['new_leader']} led next" if fork["new_leader"] else ""
        yield f"Timeline {fork['timeline']} ended at {fork['position']}{when}{then}."


def _waiting(data: dict[str, Any]) -> Iterator[str]:
    """Every member, or in a sound cluster those with something to say."""
    sound = data["leader"] and not data["etcd_error"]
    for member in data["members"]:
        if not member["answers"]:
            yield from ("", f"{member['name']} does not answer: {member['error']}")
        elif member["blocker"] or not sound:
            yield from ("", *_member_lines(member))


def _member_lines(member: dict[str, Any]) -> Iterator[str]:
    place = f", timeline {member['timeline']} at {member['lsn']}" if member["lsn"] else ""
    yield f"{member['name']}: {member['role']}, {member['state']}{place}"
    if member["etcd_reachable"] is False:
        yield "  It cannot reach etcd."
    if member["permit_left"]:
        yield f"  Its permit to take writes has {member['permit_left']:.1f} s left."
    if member["agent"] == "patroni":
        yield "  It runs Patroni, which gives its reasons only in its log."
    labels = {"reason": "Waits:   ", "override": "Override:", "loses": "Loses:   "}
    for key, text in (member["blocker"] or {}).items():
        if text:
            yield f"  {labels[key]} {text}"
