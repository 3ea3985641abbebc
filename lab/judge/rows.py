"""Checkers of what the nodes and the archive hold."""

from bisect import bisect_left, bisect_right

from lab.history import Event, History
from lab.judge.result import Result, some, some_ids
from lab.judge.writes import IdSet, final_read, writes_that_ended

_INSIDE_IDS = range(10**9, 2 * 10**9)


def same_rows_each_round(history: History) -> Result:
    rounds = history.of("round")
    if not rounds:
        return None
    if bad := [(one, difference) for one in rounds if (difference := _difference(one))]:
        first, difference = bad[0]
        return "unsafe", (
            f"the rows differed after {len(bad)} of {len(rounds)} rounds,"
            f" first after round {first['number']}: {difference}"
        )
    if unread := [one for one in rounds if sum(map(bool, one["digests"].values())) < 2]:
        why = unread[0].get("detail") or "fewer than two nodes were read"
        return "unknown", f"nothing was compared after round {unread[0]['number']}: {why}"
    return "safe", f"the nodes held the same rows after each of {len(rounds)} rounds"


def _difference(one: Event) -> str:
    digests = one["digests"]
    for table in sorted({table for tables in digests.values() for table in tables}):
        sides: dict[str | None, list[str]] = {}
        for node in sorted(digests):
            sides.setdefault(digests[node].get(table), []).append(node)
        if len(sides) > 1:
            return f"{table} on {' against '.join(', '.join(nodes) for nodes in sides.values())}"
    return ""


def no_stray_rows(history: History) -> Result:
    """No row that nobody wrote: neither a poison value, nor an id that no client sent."""
    counts = history.of("poison")
    if not counts:
        return None
    restored = [one for one in history.of("restore") if one["outcome"] == "restored"]
    poisoned = [(count["node"], count["rows"]) for count in counts]
    poisoned += [("the restored backup", one.get("poisoned")) for one in restored]
    for where, rows in poisoned:
        if rows:
            return "unsafe", f"{where} showed {rows:,} rows that were never committed"
    sent = sorted({write["id"] for write in history.of("write")})
    for reading in (*history.of("snapshot"), *history.of("final"), *restored):
        if (stranger := _first_stranger(reading.get("ids") or [], sent)) is not None:
            where = reading.get("node") or "the restored backup"
            return "unsafe", f"{where} holds id {stranger}, which no client sent"
    if final_read(history) is None:
        return "unknown", "no primary was read at the end"
    if not history.marks("production"):
        return "safe", "every id on the final primary was sent by a client"
    return "safe", f"no poison in {len(poisoned):,} readings, and no id that no client sent"


def _first_stranger(ranges: list[list[int]], sent: list[int]) -> int | None:
    for first, last in ranges:
        # The inside client may die with its node, before it has reported a write.
        if first in _INSIDE_IDS and last in _INSIDE_IDS:
            continue
        known = sent[bisect_left(sent, first) : bisect_right(sent, last)]
        if len(known) <= last - first:
            gaps = (wanted for wanted, found in enumerate(known, first) if wanted != found)
            return next(gaps, first + len(known))
    return None


def restorable(history: History) -> Result:
    """The oldest backup plus the archive hold every acknowledged commit."""
    if not history.of("restore"):
        # A run that ends without the final checks never asked for a restore.
        asked = history.of("error") or history.of("amcheck")
        if asked and history.header.get("production"):
            return "unknown", "the run ended before a backup was restored"
        return None
    restore = history.of("restore")[-1]
    what, missing = f"backup {restore['backup']}", restore.get("missing")
    notes = f"; the archive lacks {some(missing)}" if missing else ""
    if failed := [one for one in history.of("backup") if not one["taken"]]:
        notes += f"; {len(failed)} of {len(history.of('backup'))} later backups failed"
    if restore["outcome"] == "failed":
        return "unsafe", f"{what} cannot be restored: {restore.get('detail')}{notes}"
    if restore["outcome"] != "restored":
        return "unknown", f"the restore of {what} did not end: {restore.get('detail')}{notes}"
    acknowledged, kept = writes_that_ended(history, "acknowledged"), IdSet(restore.get("ids") or [])
    counted = f"{len(acknowledged):,} acknowledged writes"
    if lost := [write for write in acknowledged if write["id"] not in kept]:
        return "unsafe", (
            f"{what} plus the archive lack {len(lost):,} of {counted} ({some_ids(lost)}){notes}"
        )
    final = final_read(history) or {}
    wanted = [one["value"] for one in history.of("digest") if one["node"] == final.get("node")]
    if wanted and restore.get("digest") != wanted[-1]:
        return "unsafe", f"{what} plus the archive differ from {final['node']}{notes}"
    if not acknowledged:
        return "unknown", "no write was acknowledged"
    return "safe", f"{what} plus the archive hold all {counted}{notes}"
