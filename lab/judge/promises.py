"""Checkers of what synchronous replication and a delayed standby promise."""

from typing import Any

import orjson

from lab.history import History
from lab.judge.faults import fault_spans
from lab.judge.result import Result, some, some_ids
from lab.judge.writes import IdSet, final_read, writes_that_ended
from lab.present import Settings

_FALSE = ("false", "off", "no", "0")
_CLOCK_SLACK_S = 0.1


def _configs(history: History) -> list[dict[str, Any]]:
    """Every readable `/config` of the run."""
    found = []
    for change in history.keys("config"):
        try:
            found.append(orjson.loads(change["value"] or ""))
        except orjson.JSONDecodeError:
            continue
    return [config for config in found if isinstance(config, dict)]


def _synchronous_throughout(history: History) -> bool:
    modes = [{"synchronous_mode": config.get("synchronous_mode")} for config in _configs(history)]
    return bool(modes) and all(Settings.of(mode).synchronous for mode in modes)


def no_vanished_rows(history: History) -> Result:
    """No row was read on a primary and then vanished. Only the outside client's rows are read."""
    reads = history.of("seen")
    if not (reads or history.marks("production")) or not _synchronous_throughout(history):
        return None
    final = final_read(history)
    if final is None:
        return "unknown", "no primary was read at the end"
    shown_by = {row: read["node"] for read in reversed(reads) for row in read["ids"]}
    if not shown_by:
        return "unknown", "no row was read on a primary"
    kept = IdSet(final["ids"])
    gone = {row for row in shown_by if row not in kept}
    cancelled = {w["id"] for w in history.of("write") if w["outcome"] == "warning" or "warned" in w}
    if vanished := sorted(gone - cancelled):
        return "unsafe", (
            f"{len(vanished):,} rows were read on a primary, first on {shown_by[vanished[0]]},"
            f" and then vanished (id {some(vanished)})"
        )
    if gone:
        return "safe", (
            f"of {len(shown_by):,} rows read on a primary, {len(gone):,} vanished,"
            " each after its commit's wait was cancelled"
        )
    return "safe", f"none of {len(shown_by):,} rows read on a primary vanished"


def two_copies(history: History) -> Result:
    """No commit was acknowledged while only the primary had it."""
    could_vote = (history.header.get("production") or {}).get("could_vote", 0)
    strict = (str(config.get("synchronous_mode_strict")).lower() for config in _configs(history))
    if could_vote < 3 or not _synchronous_throughout(history) or any(s in _FALSE for s in strict):
        return None
    watched = sum(w.get("client") == "outside" for w in writes_that_ended(history, "acknowledged"))
    unawaited = history.of("unawaited")
    if alone := [one for one in unawaited if one["standbys"] == 0]:
        nodes = ", ".join(sorted({one["node"] for one in alone}))
        return "unsafe", (
            f"{nodes} acknowledged {len(alone):,} of {watched:,} writes that no standby had"
            f" ({some_ids(alone)})"
        )
    if uncounted := [one for one in unawaited if one["standbys"] is None]:
        return "unknown", (
            f"{len(uncounted):,} writes waited for no standby, and their copies were not counted"
            f" ({some_ids(uncounted)})"
        )
    if not watched:
        return "unknown", "no write was acknowledged"
    detail = f"none of {watched:,} writes was seen to be acknowledged with one copy"
    if unawaited:
        detail += f"; {len(unawaited):,} waited for no standby, but had reached one"
    return "safe", detail


def delay_held(history: History) -> Result:
    delay = (history.header.get("production") or {}).get("delay")
    if not delay or not (history.of("age") or history.marks("production")):
        return None
    # An age is a difference of wall clocks.
    steps = [span for span in fault_spans(history) if span.fault["name"].startswith("clock-step")]
    ages = [
        age
        for age in history.of("age")
        if not age.get("copied")
        and not any(step.fault["t"] <= age["t"] <= step.healed_at + delay for step in steps)
    ]
    if not ages:
        return "unknown", "the delayed standby was never read"
    youngest = min(ages, key=lambda age: age["seconds"])
    node, seconds = youngest["node"], youngest["seconds"]
    if seconds < delay - _CLOCK_SLACK_S:
        return "unsafe", f"{node} showed a commit {seconds:.1f} s old, with a delay of {delay} s"
    return "safe", f"{node} showed no commit under {delay} s old in {len(ages):,} readings"


def flushed_wal_kept(history: History) -> Result:
    """Every other promise rests on this one, whether or not the run came to need that disk."""
    claims = history.of("flushed")
    if not claims:
        return None
    if lost := [claim["node"] for claim in claims if not claim["kept"]]:
        nodes = ", ".join(sorted(set(lost)))
        return (
            "unsafe",
            f"{nodes} lost WAL reported as flushed, in {len(lost)} of {len(claims)} cuts",
        )
    return "safe", f"no node lost WAL reported as flushed, in {len(claims)} power cuts"
