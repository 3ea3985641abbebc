"""Keeps the WAL archive whole when the primary changes.

PostgreSQL archives only the segments that it wrote itself, and only while it is the primary. The
invariant here: every file of the cluster's history before `/status.archived` is in the archive, or
is listed in `/unarchived`. So standbys keep their WAL from that position on; a new leader lists
what lies between it and its own timeline; and a member that holds a listed file archives it.
"""

from ha.core.actions import ArchiveWal, KeepWal, Note, Publish
from ha.core.cluster import UNARCHIVED, Archived, Cluster
from ha.core.local import Archiver, Role
from ha.core.state import State
from ha.core.turn import Turn
from ha.core.wal_files import NO_FILES, WalFiles, history_of

KEEP_EVERY = 1.0
LEADER_FIRST = 3.0  # time for every member to say which of the listed files it holds
SEARCH_EVERY = 60.0  # for files that nobody holds: somebody may have archived them after all


def progress(archiver: Archiver, before: Archived | None) -> Archived:
    """What the leader publishes, together with the files that it has `inherited`."""
    begin = archiver.forks[-1].position if archiver.forks else 0
    position = max(archiver.position, begin - begin % archiver.segment_bytes)
    since = min(before.since, position) if before else position
    return Archived(archiver.timeline, begin, position, archiver.history_pending, since)


def inherited(archiver: Archiver, before: Archived | None) -> WalFiles:
    """The files that earlier primaries had not archived, and that this one's archiver skips."""
    if before is None:  # the numbers that its own promotion skipped are all that it knows of
        parent = archiver.forks[-1].timeline if archiver.forks else archiver.timeline
        return WalFiles.of(map(history_of, range(parent + 1, archiver.timeline)))
    begins = [0, *(fork.position for fork in archiver.forks)]
    timelines = [*(fork.timeline for fork in archiver.forks), archiver.timeline]
    start = before.position
    if (before.timeline, before.begin) not in zip(timelines, begins, strict=True):
        start = min(start, before.begin)  # the rest was archived on a timeline that was given up

    def segment_of(position: int) -> int:
        return position - position % archiver.segment_bytes

    # The segment with a timeline switch in it is archived under the new timeline.
    segments = (
        (fork.timeline, segment_of(max(start, begin)), segment_of(fork.position))
        for fork, begin in zip(archiver.forks, begins, strict=False)
    )
    # A restore looks for the latest timeline number by number, so it needs skipped ones too.
    histories = range(before.timeline + (not before.history_pending), archiver.timeline)
    return WalFiles.of((*segments, *map(history_of, histories)))


def held_by_nobody(view: Cluster) -> WalFiles:
    """The gap in the archive that no member with a running agent can fill."""
    missing = view.unarchived
    for member in view.members.values():
        missing -= member.unarchived
    return missing


def keep_archive(turn: Turn) -> None:
    state = turn.state
    local, view, backlog = state.local, state.view, state.backlog
    if not (state.has_view and local.archives and local.answering):
        return
    if view.unarchived != backlog.listed:
        if view.unarchived - backlog.listed:
            backlog.grew_at = turn.now
        backlog.listed = view.unarchived
        backlog.archived &= view.unarchived
    due = backlog.kept_at < backlog.grew_at or turn.reached(backlog.kept_at + KEEP_EVERY)
    if due and turn.do(KeepWal(view.status.archived, view.unarchived, _behind(state))):
        backlog.kept_at = turn.now
    if not (view.unarchived or backlog.unlisted):
        return
    wanted = (view.unarchived | backlog.unlisted) - backlog.archived
    if wanted != view.unarchived:
        turn.do(Publish(view.unchanged(UNARCHIVED), {UNARCHIVED: wanted or None}))
    if turn.idle("archive"):
        _archive_listed(turn)


def _behind(state: State) -> int:
    """How much of this node's WAL may be unarchived. A primary's own is kept by PostgreSQL."""
    local, archived = state.local, state.view.status.archived
    if archived is None or (local.role is Role.PRIMARY and archived.timeline == local.timeline):
        return 0
    return max(0, (local.position or 0) - archived.position)


def _archive_listed(turn: Turn) -> None:
    """One member archives each file: the leader if it holds it, or else the first by name."""
    state = turn.state
    view, backlog = state.view, state.backlog
    leading = state.tenure is not None
    settled = turn.reached(backlog.grew_at + LEADER_FIRST)
    files = (view.unarchived & backlog.held) - backlog.archived
    for name, member in view.members.items():
        if not leading and member.running and (name == view.leader or name < state.name):
            files -= member.unarchived
    files -= _histories_that_wait(view, backlog.archived)
    lost = NO_FILES
    if leading and settled and turn.reached(backlog.searched_at + SEARCH_EVERY):
        lost = held_by_nobody(view) - backlog.held - backlog.archived
    if lost and turn.do(ArchiveWal(lost, held=False)):
        backlog.searched_at = turn.now
        turn.do(Note(reason=f"the archive may lack WAL that no running member holds: {lost}"))
    elif files and (leading or settled):
        turn.do(ArchiveWal(files, reason="archiving WAL that an earlier primary left unarchived"))


def _histories_that_wait(view: Cluster, archived: WalFiles) -> WalFiles:
    """Highest first. A reader that saw only a placeholder would follow it into a dead end."""
    missing = {timeline for timeline, begin, _ in (view.unarchived - archived).ranges if not begin}
    if view.status.archived and view.status.archived.history_pending:
        missing.add(view.status.archived.timeline)
    return WalFiles.of(history_of(timeline - 1) for timeline in missing)


def wal_to_keep(behind: int, owed: int, configured: int, limit: int) -> int:
    """`wal_keep_size` in bytes. It doubles, so that a growing backlog costs few reloads."""

    def covering(distance: int) -> int:
        return 1 << (distance + configured).bit_length() if distance > configured // 2 else 0

    return max(configured, min(limit, covering(behind)), covering(owed))
