"""The leader's opinion of its standbys: which should vote, and which could succeed it."""

from ha.core.cluster import Sync
from ha.core.local import NO_WAIT, Role, StandbyNames
from ha.core.settings import SyncMode
from ha.core.state import State, Tenure
from ha.core.succession import why_unfit
from ha.core.turn import Turn


def _fewest_copies(state: State) -> int:
    """How many standbys a commit waits for even when fewer are there."""
    return state.settings.sync_node_count if state.settings.sync_strict else int(state.strict)


def names_for(state: State, names: frozenset[str], at_least: int = 0) -> StandbyNames:
    settings = state.settings
    count = max(min(settings.sync_node_count, len(names)), _fewest_copies(state))
    any_of = settings.sync_mode is SyncMode.QUORUM
    count = max(count, at_least, 0 if any_of else len(names))
    if not names:
        return StandbyNames(count=1) if count else NO_WAIT
    return StandbyNames(names, count, any_of)


def patience(state: State) -> float:
    """How long a leader bears with a voter that does not confirm."""
    return state.settings.peer_lease or state.settings.retry_timeout


def track_progress(state: State, tenure: Tenure, looked_before: float) -> None:
    """Notes since when each standby has been absent, or behind without moving.

    Nothing counts while the local server is unwell: it would evict its healthy successors.
    """
    local = state.local
    if local.role is not Role.PRIMARY or not local.answering or local.stuck:
        tenure.behind_since.clear()
        return
    listed = state.view.sync.voters if state.view.sync else frozenset()
    # It has not moved since the look before. A long gap between looks is not held against it.
    fell_behind = max(looked_before, local.at - patience(state) / 4)
    behind_since = {}
    for name in local.senders.keys() | listed | local.names_in_force.names:
        sender = local.senders.get(name)
        moved = sender is not None and sender.flushed > tenure.flushed.get(name, sender.flushed)
        if sender is None or not (moved or sender.flushed >= (local.position or 0)):
            behind_since[name] = tenure.behind_since.get(name, fell_behind)
    tenure.behind_since = behind_since
    tenure.flushed = {name: sender.flushed for name, sender in local.senders.items()}


def streams_here(state: State, name: str) -> bool:
    """Both ends agree that the standby holds this leader's history and nothing else."""
    sender, member = state.local.senders.get(name), state.view.members.get(name)
    return (
        sender is not None
        and sender.streaming
        and member is not None
        and member.running
        and member.vouched
        and member.timeline == state.local.timeline
    )


def _gone(state: State, tenure: Tenure, name: str) -> bool:
    if state.local.at >= tenure.behind_since.get(name, state.local.at) + patience(state):
        return True
    member = state.view.members.get(name)
    return name not in state.local.senders and (member is None or not member.running)


def agent_silent(state: State, tenure: Tenure, name: str, now: float) -> bool:
    """Such a standby confirms commits, but could not be sealed."""
    member, lease = state.known.get(name), state.settings.peer_lease
    if not (lease and state.settings.synchronous) or member is None or not member.is_ha:
        return False
    return now >= tenure.promises.get(name, tenure.since) + lease


def wanted_names(turn: Turn, tenure: Tenure, sync: Sync) -> StandbyNames:
    state = turn.state
    settings, local = state.settings, state.local
    count = settings.sync_node_count
    asked_for = state.view.request.candidate if state.view.request else None

    def allowed(name: str) -> bool:
        member = state.known.get(name)
        tagged_out = member is None or (member.tags.sync_priority <= 0 and name != asked_for)
        return not tagged_out and not _gone(state, tenure, name)

    streaming = {name for name in local.senders if streams_here(state, name)}
    chosen = set(filter(allowed, streaming | sync.voters))
    if len(chosen) < count:  # just after a promotion, the standbys are still on their way
        chosen.update(filter(allowed, local.names_in_force.names))
    answering = {name for name in chosen if not agent_silent(state, tenure, name, turn.now)}
    if len(answering) >= count:
        chosen = answering

    if settings.sync_mode is SyncMode.PRIORITY:
        furthest = max(tenure.flushed.values(), default=0)

        def merit(name: str) -> tuple[object, ...]:
            tags, lag = state.known[name].tags, furthest - tenure.flushed.get(name, 0)
            close = not 0 < settings.maximum_lag_on_syncnode < lag
            incumbent = name in sync.voters, name in local.names_in_force.names
            may_lead = tags.failover_priority > 0
            prompt = not state.known[name].delayed
            return name == asked_for, prompt, close, may_lead, tags.sync_priority, incumbent, name

        chosen = set(sorted(chosen, key=merit, reverse=True)[:count])
    chosen.update(sorted(sync.voters - chosen)[: max(0, _fewest_copies(state) - len(chosen))])
    return names_for(state, frozenset(chosen))


def successors(state: State, tenure: Tenure, now: float) -> set[str]:
    """The members that could win an election if this leader left now."""
    alive = {
        name: member
        for name, member in state.view.members.items()
        if name != state.name and member.running and not agent_silent(state, tenure, name, now)
    }
    sync = state.sync
    if sync and len(sync.voters & alive.keys()) <= sync.quorum:
        return set()

    def lag(name: str) -> int:
        return tenure.last_position - max(tenure.flushed.get(name, 0), alive[name].position or 0)

    return {
        name
        for name, member in alive.items()
        if why_unfit(member, state.settings, sync, lag(name), state.view.timeline) is None
    }
