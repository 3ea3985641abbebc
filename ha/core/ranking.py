"""Which of several candidates goes first, and whom it must catch up with before it does."""

from ha.core import promises
from ha.core.local import Role
from ha.core.messages import Report
from ha.core.state import Election, State
from ha.core.turn import Turn


def blocked(turn: Turn, reason: str, commits: str) -> None:
    override = f"ha failover --candidate {turn.state.name}"
    turn.wait(reason, override, f"acknowledged commits: {commits}")


def is_ahead(report: Report, state: State, by_timeline_alone: bool = False) -> bool:
    local = state.local
    if report.timeline > local.timeline:
        return True
    if by_timeline_alone and 0 < report.timeline < local.timeline:
        return False
    return (report.position or 0) > (local.position or 0)


def my_turn(
    turn: Turn, election: Election, rivals: dict[str, Report], may_lose: bool = False
) -> bool:
    """Waits for each better candidate in turn, then catches up from whoever is ahead."""
    state = turn.state
    local, patience = state.local, state.settings.patience
    if local.role is Role.PRIMARY:
        return not any(report.timeline > local.timeline for report in rivals.values())
    if local.position is None:
        turn.wait("PostgreSQL has not told its position yet")
        return False
    if election.ranked_at is None:
        election.ranked_at = turn.now
    wanted = state.view.request.candidate if state.view.request else None

    def rank(item: tuple[str, Report]) -> tuple[object, ...]:
        name, report = item
        wal = -report.timeline, -(report.position or 0)
        # A delayed standby comes last: its promotion would end the protection that it gives.
        return name != wanted, report.delayed, wal, -report.priority, name

    field = {**rivals, state.name: promises.report(state, turn.now)}
    order = [name for name, report in sorted(field.items(), key=rank) if report.may_lead]
    my_time = election.ranked_at + order.index(state.name) * patience
    if state.delayed and order[0] != state.name:  # there is no way back from its turn
        my_time += state.settings.ttl
    election.source = None
    if not turn.reached(my_time):
        turn.wait(f"{order[0]} is the better candidate")
        return False

    # Voters share one history, so among them a higher position always counts.
    ahead = {n: r for n, r in rivals.items() if is_ahead(r, state, not election.sealing)}
    if ahead and not (may_lose and turn.reached(my_time + patience)):
        best = max(ahead, key=lambda name: (ahead[name].timeline, ahead[name].position))
        election.source = state.known.get(best)
        blocked(turn, f"{best} is ahead of this node", f"those that only {best} holds")
        return False
    election.standing = True
    return local.role is Role.STOPPED or (local.detached and local.drained)
