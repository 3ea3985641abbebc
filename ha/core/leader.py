"""What a node does while it holds a permit."""

from dataclasses import replace
from datetime import UTC, datetime

from ha.core import (
    admission,
    archive,
    failsafe,
    permit,
    roster,
    slots,
    starvation,
    timelines,
    voters,
)
from ha.core.actions import (
    PrePromote,
    Promote,
    Publish,
    StartPrimary,
    StartStandby,
)
from ha.core.cluster import (
    CONFIG,
    HISTORY,
    LEADER,
    STATUS,
    UNARCHIVED,
    Status,
)
from ha.core.endings import chosen_ending, forced_ending, step_down
from ha.core.follower import launch, restart_if_asked
from ha.core.key import holds_key, lost_wal
from ha.core.local import Role
from ha.core.state import Ending, Tenure
from ha.core.turn import Turn

WATCHFUL_LOOK = 0.1  # while a voter is falling behind
ARCHIVED_EVERY = 0.5  # a file that is archived after the last notice is archived twice


def lead(turn: Turn, tenure: Tenure) -> None:
    state = turn.state
    if tenure.behind_since:
        turn.look_within(WATCHFUL_LOOK)
    tenure.ending = forced_ending(state, tenure) or tenure.ending or chosen_ending(turn, tenure)
    if not tenure.lapsed:
        permit.send_heartbeats(turn, tenure)
    if tenure.ending:
        step_down(turn, tenure, tenure.ending)
        return
    if not state.has_view or not holds_key(turn, tenure):
        return
    if tenure.promoting:  # a promotion would have to wait for the declaration
        voters.keep_peer_lease(turn, tenure)
    if state.local.role is Role.PRIMARY and state.local.ready:
        if not restart_if_asked(turn):
            voters.keep_voters(turn, tenure)
            starvation.note_starvation(turn, tenure)
            admission.keep_gate(turn, tenure)
        roster.keep_roster(turn, tenure)
        _publish_history(turn)
    else:
        tenure.starved = tenure.writes_wait = False
        _become_primary(turn, tenure)
    voters.write_proposal(turn, tenure)
    failsafe.keep_list(turn, tenure)
    _publish_status(turn, tenure)


def _become_primary(turn: Turn, tenure: Tenure) -> None:
    state = turn.state
    local = state.local
    turn.look_eagerly(tenure.unwell_since or turn.now)
    if tenure.unconfirmed or local.role is Role.PRIMARY:
        return
    names = voters.names_to_start_with(state, tenure)
    gated = admission.starts_gated(state, tenure)
    if local.pid is None:
        tenure.stopped_cleanly = local.position is not None
        if local.position is None:
            reason = "starting PostgreSQL in recovery"
            launch(turn, StartStandby(True, gated, undelay=True, reason=reason))
        elif state.guard and state.guard.deadline is None and turn.idle("guard"):
            until = None if permit.unguarded(state, tenure) else permit.deadline(state, tenure)
            reason = "starting PostgreSQL as the primary: it was stopped cleanly"
            tenure.promoting |= launch(turn, StartPrimary(until, names, gated, reason=reason))
    elif local.position is None:
        return
    elif lost_wal(state):
        if local.drained:
            tenure.promoting = True  # the old voters, this one among them, must not count again
            reason = "its WAL ends before the position that it had reached"
            tenure.ending = Ending(reason, hand_over=True, stand_back=True)
            turn.reached(turn.now + 0.001)
    elif state.node.has_pre_promote and not tenure.prepared:
        turn.do(PrePromote(reason="running pre_promote"))
    elif permit.guard_agrees(state, tenure) and (choice := timelines.next_timeline(turn, tenure)):
        timeline, reason = choice[0], f"promoting: this node holds the permit{choice[1]}"
        archived = state.view.status.archived
        tenure.promoting |= turn.do(Promote(names, timeline, gated, archived, reason=reason))


def _publish_status(turn: Turn, tenure: Tenure) -> None:
    state = turn.state
    view = state.view
    if CONFIG not in view.revisions:
        reason = "writing /config: etcd has none"
        turn.do(Publish(view.unchanged(CONFIG), {CONFIG: state.node.config}, reason=reason))
    if state.local.role is not Role.PRIMARY or not state.local.answering:
        return
    retained = frozenset(state.slot_seen if state.node.use_slots else ())
    archiver, before = state.local.archiver, view.status.archived
    archived = archive.progress(archiver, before) if archiver else None
    every = state.settings.loop_wait if archived == before else ARCHIVED_EVERY
    if turn.reached(tenure.status_at + every) or retained != view.status.retain_slots:
        status = Status(tenure.last_position, slots.positions(state), retained)
        status = replace(status, archived=archived, skipped_to=view.status.skipped_to)
        changes: dict[str, object] = {STATUS: status}
        if archiver and (files := archive.inherited(archiver, before)):
            changes[UNARCHIVED] = view.unarchived | files
        if status == view.status or turn.do(Publish(view.unchanged(LEADER, *changes), changes)):
            tenure.status_at = turn.now


def _publish_history(turn: Turn) -> None:
    state = turn.state
    view, forks = state.view, state.local.history
    if not forks:
        return
    # A predecessor's promotion may have picked the same number.
    if view.timeline == forks[-1].timeline + 1 and view.history[-1].new_leader == state.name:
        return
    recorded = {(fork.timeline, fork.position): fork for fork in view.history}
    time = datetime.fromtimestamp(turn.wall_time, UTC).isoformat()
    history = (
        *(recorded.get((fork.timeline, fork.position), fork) for fork in forks[:-1]),
        replace(forks[-1], time=time, new_leader=state.name),
    )[-state.settings.max_timelines_history :]
    turn.do(Publish(view.unchanged(LEADER, HISTORY), {HISTORY: history}))
