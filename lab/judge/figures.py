"""The figures of a run."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from lab.history import Event, History, ended_at
from lab.judge.writers import Writers
from lab.judge.writes import final_read, lost_writes, writes_that_ended


@dataclass(frozen=True)
class Figures:
    """None where a figure does not apply.

    `fault_at`, `last_renewal` and `outage_began` are instants on the history's clock; other
    times are durations in seconds.
    """

    old_leader: str | None
    new_leader: str | None
    fault_at: float | None
    last_renewal: float | None
    fault_phase: float | None
    failover_latency: float | None
    first_write_latency: float | None
    first_commit: float | None
    failover_from_renewal: float | None
    demote: float | None
    demote_from_renewal: float | None
    no_primary: float | None
    outage: float | None
    outage_began: float | None
    overlap: float
    thaw_to_stop: float | None
    acknowledged: int
    warned: int
    unknown: int
    failed: int
    lost: int | None
    lost_ids: tuple[int, ...]
    lost_inside: int | None
    lost_with_warning: int | None
    leader_changes: int
    demotions: int
    rejoin: float | None
    divergence_node: str | None
    divergence_fork: int | None
    divergence_bytes_before_recovery: int | None
    divergence_bytes_after_recovery: int | None
    divergence_commits: int | None
    final_timeline: int | None


@dataclass(frozen=True)
class Window:
    """The part of a run that timings are taken from. Safety is judged on all of it."""

    fault_at: float | None
    start: float
    stop: float

    @classmethod
    def of(cls, history: History) -> "Window":
        origins = history.marks("start") or history.of("fault")
        fault_at = origins[0]["t"] if origins else None
        start: float = history.header["t"] if fault_at is None else fault_at
        if stops := history.marks("stop"):
            return cls(fault_at, start, stops[0]["t"])
        latest = (e for kind in ("write", "probe", "key") for e in history.of(kind)[-1:])
        return cls(fault_at, start, max([start, *map(ended_at, latest)]))


@dataclass(frozen=True)
class _Succession:
    """What happened to the leader key and to the node that held it when the window opened."""

    old_leader: str | None
    new_leader: str | None
    taken_at: float | None
    demoted_at: float | None
    last_renewal: float | None
    changes: int


def measure(history: History) -> Figures:
    window = Window.of(history)
    writers = Writers(history)
    lead = _succession(history, window, writers)
    fault_at = window.fault_at
    outcomes = Counter(write["outcome"] for write in history.of("write"))
    lost = lost_writes(history)
    was_read = final_read(history) is not None
    divergence = history.of("divergence")[-1] if history.of("divergence") else {}
    demotions = _demotions(writers, window)
    first_write = _first_write(history, lead.new_leader, window)
    outage_began, outage_ended = _outage(history, window) or (None, None)
    return Figures(
        old_leader=lead.old_leader,
        new_leader=lead.new_leader,
        fault_at=fault_at,
        last_renewal=lead.last_renewal,
        fault_phase=_between(_renewal_before(history, lead.old_leader, window.start), fault_at),
        failover_latency=_between(fault_at, lead.taken_at),
        first_write_latency=_between(fault_at, first_write),
        first_commit=_first_commit(writers, lead.new_leader, window, first_write),
        failover_from_renewal=_between(lead.last_renewal, lead.taken_at),
        demote=_between(fault_at, lead.demoted_at),
        demote_from_renewal=_between(lead.last_renewal, lead.demoted_at),
        no_primary=_no_primary(writers, window) if demotions or lead.changes else None,
        outage=_between(outage_began, outage_ended),
        outage_began=outage_began,
        overlap=writers.overlap_s(),
        thaw_to_stop=writers.thaw_to_stop_s(),
        acknowledged=outcomes["acknowledged"],
        warned=outcomes["warning"],
        unknown=outcomes["unknown"],
        failed=outcomes["failed"],
        lost=len(lost) if was_read else None,
        lost_ids=tuple(sorted(write["id"] for write in lost)),
        lost_inside=sum(map(_is_inside, lost)) if was_read else None,
        lost_with_warning=len(lost_writes(history, "warning")) if was_read else None,
        leader_changes=lead.changes,
        demotions=demotions,
        rejoin=_rejoin(history, lead.old_leader),
        divergence_node=divergence.get("node"),
        divergence_fork=divergence.get("fork"),
        divergence_bytes_before_recovery=divergence.get("bytes_before_recovery"),
        divergence_bytes_after_recovery=divergence.get("bytes_after_recovery"),
        divergence_commits=divergence.get("commits"),
        final_timeline=_final_timeline(history),
    )


def _between(earlier: float | None, later: float | None) -> float | None:
    return None if earlier is None or later is None else later - earlier


def _is_inside(write: Event) -> bool:
    return write.get("client") == "inside"


def _succession(history: History, window: Window, writers: Writers) -> _Succession:
    changes = [change for change in history.keys("leader") if change["t"] <= window.stop]
    held = [change for change in changes if change["value"]]
    # The observer may first see the key just after measuring starts.
    before = [change for change in held if change["t"] <= window.start] or held[:1]
    if not before:
        return _Succession(None, None, None, None, None, 0)
    old_leader, since = before[-1]["value"], before[-1]["t"]
    moves = [c for c in changes if c["t"] > since and c["value"] != old_leader]
    taken = next((move for move in moves if move["value"]), {})

    stint = writers.stint_at(old_leader, window.start)
    demoted_at = None
    if stint and writers.has_ended(stint, window.stop):
        demoted_at = max(stint.last_sent, window.start)

    endings = [move["t"] for move in moves[:1]] + ([] if demoted_at is None else [demoted_at])
    holders = [change["value"] for change in held if change["t"] >= since]
    return _Succession(
        old_leader=old_leader,
        new_leader=taken.get("value"),
        taken_at=taken.get("t"),
        demoted_at=demoted_at,
        last_renewal=_renewal_before(history, old_leader, min(endings, default=window.start)),
        changes=sum(one != other for one, other in pairwise(holders)),
    )


def _renewal_before(history: History, node: str | None, moment: float) -> float | None:
    renewals = history.of("renewal")
    return max((r["t"] for r in renewals if r["node"] == node and r["t"] <= moment), default=None)


def _first_write(history: History, node: str | None, window: Window) -> float | None:
    if node is None:
        return None
    writes = writes_that_ended(history, "acknowledged")
    ends = (w["end"] for w in writes if w.get("node") == node and w["end"] > window.start)
    return min(ends, default=None)


def _first_commit(
    writers: Writers, node: str | None, window: Window, first_write: float | None
) -> float | None:
    """How long the new leader, once writable, took to acknowledge a client's write."""
    for stint in writers.stints:
        if first_write is not None and stint.node == node and stint.first_ended > window.start:
            return max(0.0, first_write - stint.first_ended)
    return None


def _longest_gap(moments: Iterable[float], window: Window) -> tuple[float, float]:
    """A gap that is open at the window's start counts whole; at its stop, up to there."""
    ordered = sorted(moments)
    opening = max((moment for moment in ordered if moment <= window.start), default=window.start)
    inside = (moment for moment in ordered if window.start < moment < window.stop)
    return max(pairwise([opening, *inside, window.stop]), key=lambda gap: gap[1] - gap[0])


def _outage(history: History, window: Window) -> tuple[float, float] | None:
    outside = [write for write in history.of("write") if not _is_inside(write)]
    if not outside:
        return None
    return _longest_gap((w["end"] for w in outside if w["outcome"] == "acknowledged"), window)


def _no_primary(writers: Writers, window: Window) -> float | None:
    ends = [probe["end"] for probes in writers.accepted.values() for probe in probes]
    return _between(*_longest_gap(ends, window)) if ends else None


def _demotions(writers: Writers, window: Window) -> int:
    under_way = [writers.stint_at(node, window.start) for node in writers.accepted]
    return sum(
        writers.has_ended(stint, window.stop)
        for stint in writers.stints
        if stint.last_sent >= window.start or stint in under_way
    )


def _rejoin(history: History, old_leader: str | None) -> float | None:
    """The slowest rejoin; None if any node that was brought back never streamed."""
    streaming, current = [], 0
    for role in history.of("role"):  # a diverged node streams for an instant, on its old timeline
        timeline = role.get("timeline") or current
        current = max(current, timeline) if role["role"] == "primary" else current
        if role["role"] == "streaming" and timeline >= current:
            streaming.append(role)
    durations = []
    for mark in history.marks("rejoin"):
        node = mark.get("node") or old_leader
        back = next((r for r in streaming if r["node"] == node and r["t"] >= mark["t"]), None)
        if back is None:
            return None
        durations.append(back["t"] - mark["t"])
    return max(durations, default=None)


def _final_timeline(history: History) -> int | None:
    final = final_read(history)
    primaries = [
        role
        for role in history.of("role")
        if role["role"] == "primary" and (final is None or role["node"] == final["node"])
    ]
    return primaries[-1].get("timeline") if primaries else None
