"""What `ha doctor` makes of the facts, apart from the failover itself. Pure."""

import json
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from urllib.parse import urlsplit

from ha.cli import unarchived
from ha.cli.exposure import on_loopback
from ha.cli.forecast import unfit
from ha.cli.output import names, size
from ha.cli.strictness import override_of, service_of
from ha.cli.survey import Node, Survey, dig
from ha.config import corrections_in, settings_from
from ha.config.reader import Correction
from ha.core.archive import held_by_nobody
from ha.core.cluster import STRICT_FROM
from ha.core.roster import could_vote
from ha.core.slots import slot_name
from ha.core.starvation import removal_of
from ha.etcd.client import EndpointHealth
from ha.rest.guarantee import Strictness

MUCH_WAL = 2**30
MUCH_TO_REPLAY = 64 * 2**20
DISK_LOW, DISK_CRITICAL = 0.10, 0.03  # the share that is free
SLOW_ETCD_S = 0.25


class Level(StrEnum):
    PROBLEM = "problem"
    WARNING = "warning"
    NOTE = "note"


@dataclass(frozen=True, slots=True)
class Finding:
    level: Level
    topic: str
    text: str
    command: str | None = None


@dataclass(frozen=True, slots=True)
class Facts:
    survey: Survey
    etcd: tuple[EndpointHealth, ...]
    addresses: Mapping[str, frozenset[str]] = field(default_factory=dict)  # of host names
    file_protects_rest: bool = True  # Patroni does not tell, so the file has to stand in
    open_etcd: tuple[str, ...] = ()  # the endpoints that answer a stranger


def findings(facts: Facts) -> list[Finding]:
    survey = facts.survey
    found = [
        *_members(survey),
        *_service(survey),
        *_archive(survey),
        *_slots(survey),
        *_disks(survey),
        *_etcd(facts),
        *_placement(facts),
        *_access(facts),
        *_etcd_access(facts),
        *_configuration(survey),
        *_strictness(survey),
        *_peer_lease(survey),
    ]
    return sorted(found, key=lambda finding: list(Level).index(finding.level))


def _members(survey: Survey) -> Iterator[Finding]:
    leader = survey.leader
    if survey.cluster.leader and not (leader and leader.is_primary):
        text = f"the leader, {survey.cluster.leader}, does not answer as a primary"
        yield Finding(Level.PROBLEM, "members", text, "ha why")
    for node in survey.standbys:
        if node.is_primary:
            yield Finding(Level.PROBLEM, "members", f"{node.name} is a primary without the key")
        elif trouble := _standby_trouble(node):
            yield Finding(Level.WARNING, "members", f"{node.name} {trouble}")
    for name in sorted(survey.voters - survey.nodes.keys()):
        yield Finding(Level.WARNING, "members", f"{name} is a voter, but has no member key")
    for name in survey.gone:
        text = f"{name} is in the roster, but gone; if that is for good, take it out"
        yield Finding(Level.NOTE, "members", text, removal_of(name))
    if pending := [n.name for n in survey.nodes.values() if n.detail(bool, "pending_restart")]:
        text = f"a restart is pending on {names(pending)}"
        yield Finding(Level.NOTE, "members", text, "ha restart --pending")


def _standby_trouble(node: Node) -> str | None:
    member = node.latest
    if not node.answers:
        return f"does not answer: {node.error}"
    if not node.follows:
        return f"does not stream: {node.own(str, 'blocker', 'reason') or member.state}"
    if node.own(bool, "etcd_reachable") is False:
        return "cannot reach etcd"
    if (backlog := (member.received or 0) - (member.replayed or 0)) > MUCH_TO_REPLAY:
        return f"must replay {size(backlog)} before it can be promoted"
    return None


def _service(survey: Survey) -> Iterator[Finding]:
    leader = survey.leader
    if leader and leader.writes_wait:
        text = f"writes on {leader.name} wait for a standby; bring one back, or accept one copy"
        yield Finding(Level.PROBLEM, "strict mode", text, override_of(leader))
    if leader and leader.gated:
        text = f"{leader.name} keeps clients out until a voter holds all of its WAL"
        yield Finding(Level.PROBLEM, "members", text, "ha why")


def _archive(survey: Survey) -> Iterator[Finding]:
    listed, gap = survey.cluster.unarchived, held_by_nobody(survey.cluster)
    if listed and unarchived.just_listed(survey):
        text = f"WAL of an earlier primary was listed a moment ago, to be archived: {listed}"
        yield Finding(Level.NOTE, "archive", text, "ha archive")
        return
    if gap:
        text = f"the archive has a gap that no running member can fill: {gap}"
        text += f"; {unarchived.GAP_MEANS}; {unarchived.GAP_REMEDY}"
        yield Finding(Level.PROBLEM, "archive", text, "ha archive")
    if held := listed - gap:
        text = f"WAL held by {unarchived.holder_names(survey)} is not archived yet: {held}"
        yield Finding(Level.WARNING, "archive", f"{text}; {unarchived.STUCK_MEANS}", "ha archive")


def _slots(survey: Survey) -> Iterator[Finding]:
    in_use = dig(survey.cluster.config, bool, "postgresql", "use_slots") is not False
    streaming = {n.name for n in survey.nodes.values() if n.key and not n.latest.tags.nostream}
    for node in survey.nodes.values():
        slots = node.own(dict, "slots")
        if slots is None or not node.latest.running:
            continue
        may_lead = node is survey.leader or unfit(survey, node) is None
        missing = [name for name in streaming - {node.name} if slot_name(name) not in slots]
        if in_use and may_lead and missing:
            text = f"{node.name} has no slot for {names(missing)}, and may not keep their WAL"
            yield Finding(Level.WARNING, "slots", text)
        for slot in slots:
            if (retained := dig(slots, int, slot) or 0) >= MUCH_WAL:
                text = f"the slot {slot} on {node.name} retains {size(retained)} of WAL"
                yield Finding(Level.WARNING, "slots", text)
    if unseen := [node.name for node in survey.nodes.values() if node.agent == "patroni"]:
        text = f"Patroni reports neither slots nor disk, so they are unchecked on {names(unseen)}"
        yield Finding(Level.NOTE, "slots", text)


def _disks(survey: Survey) -> Iterator[Finding]:
    for node in survey.nodes.values():
        free, total = node.own(int, "disk_free"), node.own(int, "disk_total")
        if free is not None and total and free < DISK_LOW * total:
            level = Level.PROBLEM if free < DISK_CRITICAL * total else Level.WARNING
            yield Finding(level, "disk", f"{node.name} has {size(free)} free of {size(total)}")


def _etcd(facts: Facts) -> Iterator[Finding]:
    for endpoint in facts.etcd:
        trouble = None
        if endpoint.error:
            trouble = f"is unusable: {endpoint.error}"
        elif not endpoint.has_leader:
            trouble = "has no Raft leader: it is not part of a quorum"
        elif (endpoint.latency or 0) > SLOW_ETCD_S:
            trouble = f"took {endpoint.latency:.2f} s to answer"
        if trouble:
            yield Finding(Level.WARNING, "etcd", f"{endpoint.url} {trouble}")
    if len(facts.etcd) == 1:
        yield Finding(Level.NOTE, "etcd", "the file lists one endpoint; a failover depends on it")
    for damage in facts.survey.cluster.damaged:
        yield Finding(Level.PROBLEM, "keys", damage)


def _placement(facts: Facts) -> Iterator[Finding]:
    leader = facts.survey.leader
    if leader is None:
        return

    def addresses(host: str) -> frozenset[str]:
        return facts.addresses.get(host, frozenset()) | {host}

    host = addresses(leader.host)
    beside = [e for e in facts.etcd if addresses(urlsplit(e.url).hostname or "") & host]
    elsewhere = [e for e in facts.etcd if e not in beside and e.has_leader]
    if beside and 2 * len(elsewhere) <= len(facts.etcd):
        text = f"losing {leader.name}'s host would leave no majority of the listed etcd endpoints"
        yield Finding(Level.WARNING, "etcd", f"{text}, and so prevent the failover")
    elif any(endpoint.is_leader for endpoint in beside):
        text = f"etcd's Raft leader is on {leader.name}'s host: losing it adds an etcd election"
        yield Finding(Level.WARNING, "etcd", f"{text}; `etcdctl move-leader` moves it")


def _access(facts: Facts) -> Iterator[Finding]:
    nodes = facts.survey.nodes.values()
    remedy = "set restapi.authentication or restapi.allowlist"
    if exposed := [node.name for node in nodes if node.own(str, "access") == "open"]:
        text = f"anybody can order a failover or restart on {names(exposed)}; {remedy}"
        yield Finding(Level.WARNING, "access", text)
    if trusting := [node.name for node in nodes if node.own(str, "access") == "members"]:
        text = f"any user of a member's host can give orders to {names(trusting)}, with no password"
        yield Finding(Level.NOTE, "access", text)
    if not facts.file_protects_rest and any(node.agent == "patroni" for node in nodes):
        text = f"with this file, Patroni takes orders from anybody; {remedy}"
        yield Finding(Level.WARNING, "access", text)


def _etcd_access(facts: Facts) -> Iterator[Finding]:
    hosts = {url: urlsplit(url).hostname or "" for url in facts.open_etcd}
    if urls := [u for u, h in hosts.items() if not on_loopback(h, facts.addresses.get(h, ()))]:
        text = (
            f"etcd at {names(urls)} answers a client with no certificate and no password, so "
            "whoever reaches it can run commands on the database hosts; require client certificates"
        )
        yield Finding(Level.WARNING, "access", text)


def _configuration(survey: Survey) -> Iterator[Finding]:
    shared = settings_from(survey.cluster.config)[1]
    local: defaultdict[str, list[str]] = defaultdict(list)
    for node in survey.nodes.values():
        for note in node.own(list, "notes") or ():
            if note not in shared:
                local[str(note)].append(node.name)
    corrections = corrections_in(survey.cluster.config)
    for note in (*shared, *(f"{names(members)}: {note}" for note, members in local.items())):
        if note in corrections:
            yield Finding(Level.WARNING, "config", note, _edit_command(corrections[note]))
        else:
            yield Finding(Level.NOTE, "config", note)


def _edit_command(correction: Correction) -> str:
    path, value = list(correction.path), correction.value
    while not all(re.fullmatch(r"[\w-]+", name) for name in path):  # --set splits at . and =
        value = {path.pop(): value}
    assignment = f"{'.'.join(path)}={json.dumps(value)}"
    return f"ha config edit --set {shlex.quote(assignment)}"


def _strictness(survey: Survey) -> Iterator[Finding]:
    chosen = (survey.cluster.config or {}).get("synchronous_mode_strict") not in (None, "")
    strictness, enough = service_of(survey).strictness, _possible_voters(survey) >= STRICT_FROM
    risk = "with the standbys gone, the primary acknowledges commits that only its own disk has"
    if survey.settings.synchronous and not chosen and enough:
        text = f"{risk}; auto makes them wait, and false keeps it so"
        command = "ha config edit --set synchronous_mode_strict=auto"
        yield Finding(Level.WARNING, "config", text, command)
    elif strictness is Strictness.SUSPENDED:
        text = f"`ha failover` has suspended `auto` until a voter returns: {risk}"
        yield Finding(Level.WARNING, "strict mode", text)
    elif strictness is Strictness.MISREAD and enough:
        text = f"the agent on {survey.cluster.leader} reads `auto` as false, so {risk}"
        yield Finding(Level.WARNING, "strict mode", f"{text}; upgrade it, or move the lead")


def _possible_voters(survey: Survey) -> int:
    """A cluster that no leader has written a roster for has only its keys to go by."""
    able = dict.fromkeys(survey.nodes.keys() | survey.voters, True) | dict(survey.roster.members)
    able |= {name: could_vote(node.key) for name, node in survey.nodes.items() if node.key}
    return sum(able.values())


def _peer_lease(survey: Survey) -> Iterator[Finding]:
    settings, sync, leader = survey.settings, survey.cluster.sync, survey.leader
    if leader is None or (survey.voters and sync and sync.peer_lease):
        return
    # Those that vote now, and those that the leader may list at any time.
    voters = [n for n in survey.standbys if n.name in survey.voters or n.may_vote]
    if not voters:
        return
    if patroni := [node.name for node in (leader, *voters) if node.agent == "patroni"]:
        text = f"a faster failover needs `ha` on the leader and every voter: {names(patroni)} left"
        yield Finding(Level.NOTE, "peer lease", text)
    elif not (settings.peer_lease and settings.synchronous):
        command = "ha config edit"
        command += "" if settings.peer_lease else " --set peer_lease=2"
        command += "" if settings.synchronous else " --set synchronous_mode=quorum"
        text = "every voter runs `ha`, so a lost primary can be replaced without waiting for ttl"
        text += "" if settings.synchronous else " (commits will wait for a standby)"
        yield Finding(Level.NOTE, "peer lease", text, command)
    elif not settings.pause:
        text = "it is configured but not in force: the leader lacks voters or their promises"
        yield Finding(Level.WARNING, "peer lease", text)
