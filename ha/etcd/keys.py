"""The values of the cluster's keys, in Patroni's JSON.

Whatever the core writes must read back equal, because it rewrites a key until it does.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from ha import __version__
from ha.config import tags_from
from ha.config.dynamic import MIN_PEER_LEASE
from ha.config.tree import check_json
from ha.core.cluster import (
    CONFIG,
    FAILOVER,
    FAILSAFE,
    HISTORY,
    INITIALIZE,
    LEADER,
    MEMBERS,
    ROSTER,
    STATUS,
    SYNC,
    UNARCHIVED,
    Archived,
    Cluster,
    Fork,
    Member,
    Request,
    Roster,
    Status,
    Sync,
)
from ha.core.wal_files import NO_FILES, WalFiles
from ha.etcd.client import Listing
from ha.etcd.fields import (
    optional,
    optional_whole,
    positions,
    present,
    seconds,
    typed,
    url,
    whole,
)

PATRONI_VERSION = "4.1.6"  # Patroni chooses its features by the versions of the other members
DETAILS = (
    "tags",
    "proxy_url",
    "pause",
    "pending_restart",
    "pending_restart_reason",
    "scheduled_restart",
    "checkpoint_after_promote",
    "commits_without_standby",
)
_SYSTEM_ID = re.compile("([0-9]{10,20})?")  # Patroni, too, disregards a shorter one
_HISTORY_VALUES = 200_000  # a line for each failover, for ever
_LEGACY_STATUS = "optime/leader"
_GARBLED = "it has control characters in a name"
_STRICT_PLACEHOLDERS = {"", "*", "__patroni_strict_sync_replica_placeholder__"}


def encode(key: str, value: object) -> bytes:
    if key in (LEADER, INITIALIZE):
        return str(value).encode()
    return json.dumps(document_of(value), separators=(",", ":")).encode()


def document_of(value: object) -> Any:
    """The JSON data that stands for a key's value."""
    match value:
        case Member():
            return _member_document(value)
        case Sync():
            voters = ",".join(sorted(value.voters)) or None
            listed = {"leader": value.leader, "quorum": value.quorum, "sync_standby": voters}
            return listed | present(peer_lease=value.peer_lease or None)
        case Status():
            return present(
                optime=value.position,
                slots=dict(value.slots) or None,
                retain_slots=sorted(value.retain_slots) or None,
                released_by=value.released_by,
                fell_ill=value.fell_ill or None,
                archived=value.archived and asdict(value.archived),
                skipped_to=value.skipped_to or None,
            )
        case Roster():
            members = {name: {"could_vote": votes} for name, votes in value.members.items()}
            return present(members=members, strict_suspended=value.suspended or None)
        case WalFiles():
            return [list(found) for found in value.ranges]
        case Request():
            at = None if value.scheduled_at is None else iso_time(value.scheduled_at)
            return present(leader=value.leader, member=value.candidate, scheduled_at=at)
        case Fork():
            line = [value.timeline, value.position, value.reason, value.time, value.new_leader]
            while line[-1] is None:
                line.pop()
            return line
        case tuple():
            return [document_of(fork) for fork in value]
        case Mapping():
            return dict(value)
    raise TypeError(f"no key holds a {type(value).__name__}")


def iso_time(epoch_seconds: float) -> str:
    return datetime.fromtimestamp(epoch_seconds, UTC).isoformat()


def _member_document(member: Member) -> dict[str, Any]:
    return present(
        conn_url=member.conn_url,
        api_url=member.api_url,
        state=member.state,
        role=member.role,
        version=PATRONI_VERSION,
        agent=f"ha {__version__}" if member.is_ha else None,
        vouched=None if member.vouched else False,
        handicap=member.handicap,
        xlog_location=member.position,
        receive_lsn=member.received,
        replay_lsn=member.replayed,
        replication_state=member.replication_state,
        timeline=member.timeline or None,
        delayed=member.delayed or None,
        starved=member.starved or None,
        unreachable=sorted(member.unreachable) or None,
        unarchived=document_of(member.unarchived) or None,
    ) | _details(member.details)


def _details(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: fields[name] for name in DETAILS if name in fields}


@dataclass(frozen=True, slots=True)
class _Damaged:
    cause: str


def decode(listing: Listing, prefix: str) -> Cluster:
    """Never raises: a value that cannot be read is named in `damaged`, and counts as absent."""
    items = {item.key.removeprefix(prefix): item for item in listing.values}
    found = {key: _read(key, item.value) for key, item in items.items()}
    damaged = {key: value.cause for key, value in found.items() if isinstance(value, _Damaged)}
    found = {key: value for key, value in found.items() if key not in damaged}
    members = {value.name: value for value in found.values() if isinstance(value, Member)}
    leader, sync, request = found.get(LEADER), found.get(SYNC), found.get(FAILOVER)
    if leader and _garbled({leader}, members):
        leader, damaged[LEADER] = None, _GARBLED
    if sync:
        voters = frozenset(spelled(name, members) for name in sync.voters)
        sync = replace(sync, leader=spelled(sync.leader, members), voters=voters)
        if not 0 <= sync.quorum < max(len(voters), 1):
            damaged[SYNC] = f"{len(voters)} voters cannot have a quorum of {sync.quorum}"
        if _garbled({sync.leader, *voters}, members):
            damaged[SYNC] = _GARBLED
    if request:
        names = (name and spelled(name, members) for name in (request.leader, request.candidate))
        request = Request(next(names), next(names), request.scheduled_at)
    return Cluster(
        revision=listing.revision,
        revisions={key: item.mod_revision for key, item in items.items()},
        leases={key: item.lease for key, item in items.items() if item.lease},
        leader=leader,
        system_id=found.get(INITIALIZE),
        sync=Sync("") if SYNC in damaged else sync,
        members=members,
        status=found.get(STATUS) or found.get(_LEGACY_STATUS) or Status(),
        request=request,
        failsafe=found.get(FAILSAFE),
        history=found.get(HISTORY, ()),
        config=found.get(CONFIG),
        roster=found.get(ROSTER),
        unarchived=found.get(UNARCHIVED, NO_FILES),
        damaged=tuple(f"{prefix}{key} is damaged: {cause}" for key, cause in damaged.items()),
    )


def _garbled(names: set[str], members: Mapping[str, Member]) -> bool:
    """Such bytes must not depose a primary, unless a Patroni member does go by them."""
    return not all(name.isprintable() for name in names - members.keys())


def spelled(name: str, members: Iterable[str]) -> str:
    """The name as its member spells it. Patroni ignores case, as PostgreSQL does."""
    if name in members:
        return name
    return next((member for member in members if member.lower() == name.lower()), name)


@lru_cache(maxsize=128)
def _read(key: str, value: bytes) -> Any:
    """Cached by value, since revisions repeat after etcd has lost data."""
    name = key.removeprefix(MEMBERS)
    try:
        if key == INITIALIZE:
            return _system_id(value.decode())
        if key == LEADER:
            return _name(value.decode(), "the leader")
        if key in _READERS:
            return _READERS[key](_parse(key, value))
        if name not in (key, "") and "/" not in name:
            return _member(name, _parse(key, value))
    except (json.JSONDecodeError, UnicodeError, RecursionError):
        return _Damaged("it is not JSON" if key not in (LEADER, INITIALIZE) else "it is not text")
    except (ValueError, OverflowError) as error:
        return _Damaged(str(error))
    return None


def _parse(key: str, value: bytes) -> Any:
    document = json.loads(value)
    if key == HISTORY:
        check_json(document, _HISTORY_VALUES)
    else:
        check_json(document)
    return document


def _system_id(text: str) -> str:
    if not _SYSTEM_ID.fullmatch(text):
        raise ValueError("it is no system identifier")
    return text


def _name(value: object, what: str) -> str:
    name = typed(value, str, what)
    if not name:
        raise ValueError(f"{what} has no name")
    return name


def _object(document: object) -> dict[str, Any]:
    return typed(document, dict, "it")


def _member(name: str, document: object) -> Member:
    fields = _object(document)
    role = optional(fields, "role", str) or "uninitialized"
    return Member(
        name=name,
        api_url=url(fields.get("api_url"), "api_url"),
        conn_url=url(fields.get("conn_url"), "conn_url"),
        state=optional(fields, "state", str) or "stopped",
        role="primary" if role == "master" else role,
        timeline=optional_whole(fields, "timeline") or 0,
        replication_state=optional(fields, "replication_state", str),
        is_ha=(optional(fields, "agent", str) or "").startswith("ha "),
        vouched=optional(fields, "vouched", bool) is not False,
        handicap=optional(fields, "handicap", str),
        tags=tags_from(optional(fields, "tags", dict) or {}),
        details=_details(fields),
        position=optional_whole(fields, "xlog_location"),
        received=optional_whole(fields, "receive_lsn"),
        replayed=optional_whole(fields, "replay_lsn"),
        delayed=bool(optional(fields, "delayed", bool)),
        starved=bool(optional(fields, "starved", bool)),
        unreachable=frozenset(
            _name(other, "a member") for other in optional(fields, "unreachable", list) or ()
        ),
        unarchived=_wal_files(fields.get("unarchived", [])),
    )


def read_roster(document: object) -> Roster:
    fields = _object(document)
    members = {
        _name(name, "a member"): typed(_object(entry).get("could_vote"), bool, "could_vote")
        for name, entry in typed(fields.get("members"), dict, "members").items()
    }
    return Roster(members, bool(optional(fields, "strict_suspended", bool)))


def _wal_files(document: object) -> WalFiles:
    rows = [typed(row, list, "a range") for row in typed(document, list, "the WAL files")]
    if any(len(row) != 3 for row in rows):
        raise ValueError("a range of WAL files is not a timeline and two positions")
    return WalFiles.of(
        (_timeline(timeline), whole(begin, "a position"), whole(end, "a position"))
        for timeline, begin, end in rows
    )


def _timeline(value: object) -> int:
    if not 0 < (timeline := typed(value, int, "a timeline")) < 2**32:
        raise ValueError("a timeline is out of range")
    return timeline


def _archived(fields: Mapping[str, Any]) -> Archived:
    return Archived(
        _timeline(fields.get("timeline")),
        whole(fields.get("begin"), "begin"),
        whole(fields.get("position"), "position"),
        bool(optional(fields, "history_pending", bool)),
        whole(fields.get("since"), "since"),
    )


def _sync(document: object) -> Sync | None:
    fields = _object(document)
    if fields.get("leader") is None:
        return None
    listed = (optional(fields, "sync_standby", str) or "").split(",")
    voters = {name.strip() for name in listed} - _STRICT_PLACEHOLDERS
    lease = seconds(fields.get("peer_lease", 0), "peer_lease")
    if lease and (lease < MIN_PEER_LEASE or not voters):  # it would fence the leader at once
        raise ValueError("no leader could hold its peer_lease")
    return Sync(
        _name(fields["leader"], "the leader"),
        frozenset(voters),
        optional(fields, "quorum", int) or 0,
        lease,
    )


def _status(document: object) -> Status:
    fields = {"optime": document} if isinstance(document, int) else _object(document)
    retained = optional(fields, "retain_slots", list) or ()
    return Status(
        optional_whole(fields, "optime") or 0,
        positions(fields, "slots"),
        frozenset(_name(slot, "a slot") for slot in retained),
        optional(fields, "released_by", str),
        bool(optional(fields, "fell_ill", bool)),
        _archived(archived) if (archived := optional(fields, "archived", dict)) else None,
        0 if fields.get("skipped_to") is None else _timeline(fields["skipped_to"]),
    )


def _request(document: object) -> Request | None:
    fields = _object(document)
    leader, candidate = (optional(fields, name, str) or None for name in ("leader", "member"))
    at = None
    if text := optional(fields, "scheduled_at", str):
        moment = datetime.fromisoformat(text)
        if moment.tzinfo is None:
            raise ValueError("scheduled_at has no time zone")
        at = moment.timestamp()
        iso_time(at)  # raises at the ends of the calendar
    return Request(leader, candidate, at) if leader or candidate else None


def _fork(document: object) -> Fork:
    names = ("timeline", "position", "reason", "time", "leader")
    line = dict(zip(names, typed(document, list, "a line"), strict=False))
    return Fork(
        whole(line.get("timeline"), "a timeline"),
        whole(line.get("position"), "a position"),
        optional(line, "reason", str) or "",
        optional(line, "time", str),
        optional(line, "leader", str),
    )


_READERS: Mapping[str, Callable[[Any], object]] = {
    CONFIG: _object,
    SYNC: _sync,
    STATUS: _status,
    _LEGACY_STATUS: _status,
    FAILOVER: _request,
    ROSTER: read_roster,
    UNARCHIVED: _wal_files,
    HISTORY: lambda lines: tuple(map(_fork, typed(lines, list, "it"))),
    FAILSAFE: lambda urls: {name: url(at, "an address") for name, at in _object(urls).items()},
}
