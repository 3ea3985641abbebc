"""No clone without a cause.

A single fault never makes a clone necessary: a rewind mends what it leaves. A second one may, by
interrupting that rewind. The history does not show the moment of a clone, so whatever could have
been such a second fault counts as one.
"""

from collections import defaultdict
from itertools import pairwise

from lab.history import Event, History
from lab.judge.faults import FaultSpan, fault_spans
from lab.judge.result import Result

_AT_WORK = ("primary", "streaming")


def no_needless_clone(history: History) -> Result:
    readings: dict[str, list[Event]] = defaultdict(list)
    for reading in history.of("data"):
        readings[reading["node"]].append(reading)
    if not readings:
        return None
    pairs = [pair for of_node in readings.values() for pair in pairwise(of_node)]
    clones = [(before, after) for before, after in pairs if before["identity"] != after["identity"]]
    spans = fault_spans(history)
    needless = [
        after
        for before, after in clones
        if not _has_cause(history, spans, after["node"], before["t"], after["t"])
    ]
    if needless:
        first = min(needless, key=lambda reading: reading["t"])
        number = 1 + sum(one["t"] < first["t"] for one in history.of("round"))
        return "unsafe", (
            f"{len(needless)} of {len(clones)} clones had no cause,"
            f" first that of {first['node']} in round {number}"
        )
    if once := sorted(node for node, of_node in readings.items() if len(of_node) < 2):
        return "unknown", f"the data directory of {', '.join(once)} was read only once"
    return "safe", f"each of {len(clones)} clones had a cause" if clones else "no node was cloned"


def _has_cause(
    history: History, spans: list[FaultSpan], node: str, since: float, until: float
) -> bool:
    absence = _absence(history, node, since, until)
    since = min(since, absence[0]) if absence else since
    spans = [span for span in spans if span.fault["t"] <= until and span.healed_at >= since]
    if any(
        span.target == node and (span.fault.get("replaces_data") or _kind(span) == "full-disk")
        for span in spans
    ):
        return True
    if absence is None:
        return False
    left, back = absence
    involved = {node, *_leaders(history, since, until)}
    during = {
        id(span.fault): span
        for span in spans
        if span.target in involved and span.fault["t"] <= back and span.healed_at >= left
    }
    # Lost packets may first depose a primary, and then break its rewind too.
    return len(during) > 1 or any(
        span.fault["t"] > left or _kind(span) == "loss" for span in during.values()
    )


def _kind(span: FaultSpan) -> str:
    return str(span.fault["name"].partition(" ")[0])


def _absence(history: History, node: str, since: float, until: float) -> tuple[float, float] | None:
    """From when the node first neither led nor streamed, to its last return.

    It may begin before `since`: a round does not wait for the delayed standby to stream.
    """
    left, back = None, None
    for change in history.of("role"):
        t = change["t"]
        if change["node"] != node or t > until:
            continue
        if change["role"] not in _AT_WORK:
            left, back = t if left is None else left, None
        elif t < since:
            left = None
        elif left is not None and back is None:
            back = t
    return None if left is None else (left, until if back is None else back)


def _leaders(history: History, since: float, until: float) -> set[str | None]:
    changes = history.keys("leader")
    before = [change for change in changes if change["t"] < since][-1:]
    return {c["value"] for c in (*before, *(c for c in changes if since <= c["t"] <= until))}
