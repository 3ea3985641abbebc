"""The checkers, and the verdict that they add up to.

A checker returns None when the run had no workload for it, and "unknown" when it had one but the
evidence is missing: a check that could not have failed never says "safe".
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

from lab.history import Event, History
from lab.judge.clones import no_needless_clone
from lab.judge.promises import delay_held, flushed_wal_kept, no_vanished_rows, two_copies
from lab.judge.result import Result, Safety, some_ids
from lab.judge.rows import no_stray_rows, restorable, same_rows_each_round
from lab.judge.writers import THAW_GRACE_S, Writers
from lab.judge.writes import IdSet, final_read, lost_writes, missing_writes, writes_that_ended


@dataclass(frozen=True)
class Finding:
    checker: str
    outcome: Safety
    detail: str


@dataclass(frozen=True)
class Verdict:
    """`safety` judges the cluster; `passed` says whether the experiment saw what it expected."""

    safety: Safety
    findings: tuple[Finding, ...]
    passed: bool


def judge(history: History) -> Verdict:
    findings = tuple(
        Finding(name, *result) for name, check in _CHECKERS.items() if (result := check(history))
    )
    outcomes = {finding.outcome for finding in findings}
    safety: Safety = (
        "unsafe" if "unsafe" in outcomes else "unknown" if "unknown" in outcomes else "safe"
    )
    held = [expectation["passed"] for expectation in history.of("expectation")]
    return Verdict(safety, findings, passed=bool(held) and all(held) and not history.of("error"))


def _acknowledged_inserts(history: History) -> Result:
    final = final_read(history)
    if final is None:
        return "unknown", "no primary was read at the end"
    total = len(writes_that_ended(history, "acknowledged"))
    if lost := lost_writes(history):
        return "unsafe", (
            f"{final['node']} lacks {len(lost):,} of {total:,} acknowledged writes"
            f" ({some_ids(lost)})"
        )
    if late := missing_writes(history, "acknowledged"):
        return "unknown", f"writes were acknowledged after the final read ({some_ids(late)})"
    if not total:
        return "unknown", "no write was acknowledged"
    detail = f"{final['node']} holds all {total:,} acknowledged writes"
    if warned := lost_writes(history, "warning"):
        detail += f"; it lacks {len(warned):,} that ended with a warning"
    return "safe", detail


def _failed_writes(history: History) -> Result:
    final = final_read(history)
    failed = writes_that_ended(history, "failed")
    if final is None or not failed:
        return None
    kept = IdSet(final["ids"])
    present = [write for write in failed if write["id"] in kept]
    counted = f"of {len(failed):,} writes reported as failed"
    if present:
        return "unsafe", f"{final['node']} holds {len(present):,} {counted} ({some_ids(present)})"
    return "safe", f"{final['node']} holds none {counted}"


def _one_writer(history: History) -> Result:
    writers = Writers(history)
    if breaches := [overlap for overlap in writers.overlaps if not overlap.within_thaw_grace]:
        worst = max(breaches, key=lambda overlap: overlap.end - overlap.start)
        return "unsafe", (
            f"{' and '.join(worst.nodes)} both took writes for {worst.end - worst.start:.3f} s"
        )
    acknowledged = [w for w in writes_that_ended(history, "acknowledged") if w.get("node")]
    if intruders := _acknowledged_beside_a_writer(acknowledged, writers):
        return "unsafe", (
            f"{intruders[0]['node']} acknowledged a client's commit while another node"
            f" took writes ({some_ids(intruders)})"
        )
    if unprobed := {write["node"] for write in acknowledged} - writers.accepted.keys():
        return "unknown", f"{', '.join(sorted(unprobed))} took clients' writes but no probe"
    if not writers.stints:
        return "unknown", "no node took a probe"
    if writers.overlaps:
        return "safe", (
            f"a thawed node stopped within {THAW_GRACE_S} s and acknowledged no client's commit"
        )
    return "safe", "no two nodes took writes at once"


def _acknowledged_beside_a_writer(writes: list[Event], writers: Writers) -> list[Event]:
    """The writes that began and ended inside a stint of some other node."""
    intruders = []
    for node in writers.accepted:
        stints = [stint for stint in writers.stints if stint.node == node]
        starts = [stint.first_ended for stint in stints]
        # A frozen node is no writer, although its stint may go on for an instant after the thaw.
        freezes = [freeze for freeze in writers.freezes if freeze.node == node]
        intruders += [
            write
            for write in writes
            if write["node"] != node
            and (begun := bisect_left(starts, write["t"]))
            and write["end"] < stints[begun - 1].last_sent
            and not any(
                f.frozen_at <= write["end"] and write["t"] <= f.thawed_at + THAW_GRACE_S
                for f in freezes
            )
        ]
    return intruders


def _bank(history: History) -> Result:
    audits = history.of("bank")
    if not audits:
        return None
    if wrong := [audit for audit in audits if audit["total"] != audit["expected"]]:
        first = wrong[0]
        return "unsafe", (
            f"{len(wrong):,} of {len(audits):,} totals were wrong, first on {first['node']}:"
            f" {first['total']} for {first['expected']}"
        )
    return "safe", f"all {len(audits):,} totals were right"


def _monotonic_reads(history: History) -> Result:
    reads = history.of("read")
    if not reads:
        return None
    by_end = sorted(reads, key=lambda read: read["end"])
    ends = [read["end"] for read in by_end]
    highest = list(accumulate((read["value"] for read in by_end), max))
    freezes, after_thaw = Writers(history).freezes, 0
    for read in reads:
        ended_before = bisect_left(ends, read["t"])
        if not ended_before or read["value"] >= highest[ended_before - 1]:
            continue
        if not any(
            f.node == read["node"] and f.frozen_at <= read["t"] <= f.thawed_at + THAW_GRACE_S
            for f in freezes
        ):
            return "unsafe", (
                f"{read['node']} returned {read['value']} after {highest[ended_before - 1]}"
                " had been read"
            )
        after_thaw += 1
    if after_thaw:
        return "safe", (
            f"of {len(reads):,} reads, {after_thaw} went back, each on a node that had been frozen"
            f" until {THAW_GRACE_S} s before at most"
        )
    return "safe", f"none of {len(reads):,} reads went back"


def _identical_replicas(history: History) -> Result:
    digests = {digest["node"]: digest["value"] for digest in history.of("digest")}
    if not digests:
        return None
    groups: dict[str, list[str]] = {}
    for node, value in sorted(digests.items()):
        groups.setdefault(value, []).append(node)
    sides = [", ".join(nodes) for nodes in groups.values()]
    if len(sides) > 1:
        return "unsafe", f"the data differs: {' against '.join(sides)}"
    if len(digests) == 1:
        return "unknown", f"only {sides[0]} was read"
    return "safe", f"{sides[0]} hold the same data"


def _amcheck(history: History) -> Result:
    checks = history.of("amcheck")
    if not checks:
        return None
    if corrupt := [check for check in checks if not check["clean"]]:
        return "unsafe", "; ".join(f"{c['node']}: {c.get('detail') or 'corrupt'}" for c in corrupt)
    return "safe", f"clean on {', '.join(sorted({check['node'] for check in checks}))}"


_CHECKERS: dict[str, Callable[[History], Result]] = {
    "acknowledged inserts": _acknowledged_inserts,
    "failed writes": _failed_writes,
    "one writer": _one_writer,
    "bank": _bank,
    "monotonic reads": _monotonic_reads,
    "identical replicas": _identical_replicas,
    "amcheck": _amcheck,
    "same rows each round": same_rows_each_round,
    "no stray rows": no_stray_rows,
    "no vanished rows": no_vanished_rows,
    "two copies": two_copies,
    "no needless clone": no_needless_clone,
    "delay held": delay_held,
    "flushed WAL kept": flushed_wal_kept,
    "restore": restorable,
}
