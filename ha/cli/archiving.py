"""`ha archive` and `ha archive forget`."""

from collections.abc import Iterator
from typing import Any

from ha.cli import unarchived
from ha.cli.connection import ETCD_TIMEOUT_S, Connection
from ha.cli.output import Exit, Outcome, Refusal, confirm, progress
from ha.cli.survey import Survey
from ha.core.archive import held_by_nobody
from ha.core.cluster import UNARCHIVED
from ha.core.wal_files import WalFiles, format_lsn, history_of


async def show_archive(connection: Connection) -> Outcome:
    survey = await connection.survey()
    if damage := connection.damage_of(survey.cluster, UNARCHIVED):
        raise Refusal(f"{damage}; take a new base backup, and then run `ha archive forget`")
    return archive_state(survey)


def archive_state(survey: Survey) -> Outcome:
    cluster = survey.cluster
    archived, gap = cluster.status.archived, held_by_nobody(cluster)
    data = {
        "archived": archived
        and {
            "timeline": archived.timeline,
            "up_to": format_lsn(archived.position),
            "since": format_lsn(archived.since),
        },
        "unarchived": _ranges(cluster.unarchived),
        "holders": {name: _ranges(files) for name, files in unarchived.holders(survey).items()},
        "held_by_nobody": _ranges(gap),
    }
    code = Exit.DEGRADED if cluster.unarchived else Exit.OK
    if gap and not unarchived.just_listed(survey):
        code = Exit.FAILED
    return Outcome(data, list(_lines(survey)), code)


def _ranges(files: WalFiles) -> list[dict[str, Any]]:
    return [
        {"timeline": timeline, "history": True}
        if (timeline, begin, end) == history_of(timeline)
        else {"timeline": timeline, "from": format_lsn(begin), "to": format_lsn(end)}
        for timeline, begin, end in files.ranges
    ]


def _lines(survey: Survey) -> Iterator[str]:
    cluster = survey.cluster
    if archived := cluster.status.archived:
        yield f"Archived up to {format_lsn(archived.position)} on timeline {archived.timeline}."
        yield f"The WAL before {format_lsn(archived.since)} is not accounted for."
    else:
        yield "No progress is recorded: archive_mode is not `on`, or the leader does not report it."
    if not cluster.unarchived:
        yield "No file of an earlier primary is listed as unarchived."
        return
    yield f"Left unarchived by earlier primaries: {cluster.unarchived}"
    yield from (f"  {name} holds {files}" for name, files in unarchived.holders(survey).items())
    if gap := held_by_nobody(cluster):
        yield f"  no running member holds {gap}"
    if unarchived.just_listed(survey):
        yield "They were listed a moment ago; look again in a few seconds."
    elif gap:
        yield f"That is a gap: {unarchived.GAP_MEANS}."
        yield f"To mend it, {unarchived.GAP_REMEDY}."
    else:
        yield f"The holders keep trying; {unarchived.STUCK_MEANS}."


async def forget(connection: Connection, yes: bool) -> Outcome:
    survey = await connection.survey()
    cluster = survey.cluster
    damage = connection.damage_of(cluster, UNARCHIVED)
    if not (cluster.unarchived or damage):
        return Outcome({"forgotten": [], "at_stake": []}, ["Nothing is listed as unarchived."])
    stakes = [
        f"This gives up {cluster.unarchived or 'whatever the damaged /unarchived listed'}.",
        f"If the archive lacks that WAL, {unarchived.GAP_MEANS}.",
        "Nothing will archive it or report it any more, so take a new base backup first.",
    ]
    if holders := unarchived.holder_names(survey):
        stakes.append(f"The copies on {holders}, which could still be archived, will be dropped.")
    progress(*stakes)
    confirm(f"Forget the unarchived WAL of {survey.scope}?", yes)
    expect = cluster.unchanged(UNARCHIVED)
    after = await connection.store.write(expect, {UNARCHIVED: None}, ETCD_TIMEOUT_S)
    if after.revision_of(UNARCHIVED):
        raise Refusal("the list has just changed; nothing was forgotten, see `ha archive`")
    data = {"forgotten": _ranges(cluster.unarchived), "at_stake": stakes}
    return Outcome(data, ["The list of unarchived WAL is empty now."])
