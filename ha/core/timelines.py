"""Which timeline a promotion takes: never one that the archive or etcd knows already.

PostgreSQL would ask `restore_command` in the middle of the promotion, however long that takes.
So standbys ask beforehand, and once more when a promotion may be near.
"""

from dataclasses import replace

from ha.core.actions import AskArchive, Publish
from ha.core.cluster import LEADER, STATUS
from ha.core.local import Role
from ha.core.state import NEVER, State, Tenure
from ha.core.turn import Turn
from ha.core.wal_files import Range, history_of

ASK_AGAIN = 1.0  # while a promotion may be near
WAIT = 0.25  # the longest that a promotion waits for the answer
RECENT_LOOPS = 6
SKIP_FEW, SKIP_MANY = 2, 10  # with and without a recent answer


def _highest(state: State) -> int:
    view = state.view
    return max(state.local.timeline, view.timeline, view.status.skipped_to, state.timelines.highest)


def _promotion_is_near(turn: Turn) -> bool:
    state = turn.state
    sync, request = state.view.sync, state.view.request
    if state.tenure or state.election or (request and request.scheduled_at is None):
        return True
    lease = sync.peer_lease if sync and state.is_voter else 0
    return bool(lease) and turn.reached(state.promised_at + lease / 4)


def _witness(state: State) -> Range | None:
    """A file that the archive has. One that cannot give it says "no such file" to everything."""
    archived = state.view.status.archived
    if state.timelines.highest:
        return history_of(state.timelines.highest)
    if archived is None:
        return None
    if archived.timeline > 1 and not archived.history_pending:
        return history_of(archived.timeline)
    if archived.timeline == 1 and archived.position > archived.since:
        return 1, archived.position - 1, archived.position
    return None


def watch_archive(turn: Turn) -> None:
    state = turn.state
    known, local = state.timelines, state.local
    may_lead = state.node.tags.failover_priority > 0
    if not (state.node.has_archive and may_lead and local.role is Role.STANDBY):
        known.near_since = None
        return
    near = _promotion_is_near(turn)
    if not near:
        known.near_since = None
    elif known.near_since is None:
        known.near_since, known.asked_at = turn.now, NEVER
    due = turn.reached(known.asked_at + (ASK_AGAIN if near else state.settings.loop_wait))
    if due and turn.do(AskArchive(_highest(state) + 1, near, _witness(state) if near else None)):
        known.asked_at = turn.now


def note_answer(state: State, action: AskArchive, found: bool, began: float) -> None:
    known = state.timelines
    if found:
        known.highest = max(known.highest, action.timeline)
        known.asked_at = known.answered_at = known.sure_at = NEVER
    else:
        known.answered_at = began
        known.sure_at = began if action.for_promotion else known.sure_at


def next_timeline(turn: Turn, tenure: Tenure) -> tuple[int, str] | None:
    """The timeline, with a remark for the log, once a promotion may take it.

    A skip is recorded first. Otherwise the next promotion could take a number in the gap, and a
    restore would take this timeline for the latest.
    """
    state, view = turn.state, turn.state.view
    choice = tenure.next_timeline = tenure.next_timeline or _choose(turn)
    if choice and choice[0] > max(state.local.timeline + 1, view.status.skipped_to):
        status = replace(view.status, skipped_to=choice[0])
        turn.do(Publish(view.unchanged(LEADER, STATUS), {STATUS: status}))
        return None
    return choice


def _choose(turn: Turn) -> tuple[int, str] | None:
    state = turn.state
    known, settings, highest = state.timelines, state.settings, _highest(state)
    if not state.node.has_archive or turn.now < known.sure_at + settings.patience + ASK_AGAIN:
        return highest + 1, ""
    if not turn.reached((known.near_since or turn.now) + WAIT):
        return None
    recent = turn.now < known.answered_at + RECENT_LOOPS * settings.loop_wait
    timeline = highest + 1 + (SKIP_FEW if recent else SKIP_MANY)
    return timeline, f"; the archive has not said which timelines it has, so skipping to {timeline}"
