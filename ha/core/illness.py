"""When a primary is too ill to keep the lead.

A query or a load that brought down one primary will do the same to the next. So a leader that took
over from an ill one, and falls ill itself, mends its own PostgreSQL instead of passing the lead on.
"""

from ha.core.local import Local, Role
from ha.core.standbys import successors
from ha.core.state import DEMOTION_GRACE, Ending, State, Tenure
from ha.core.turn import Turn


def writable(local: Local) -> bool:
    return local.role is Role.PRIMARY and local.answering and not local.stuck


def track_health(state: State, tenure: Tenure, before: Local, now: float) -> None:
    local = state.local
    if local.pid is not None and local.pid != before.pid:
        tenure.has_crashed |= tenure.served and not state.start_wanted
        tenure.served, tenure.resumed, tenure.next_timeline = False, None, None
    if not local.disk_full:
        tenure.full_since = None
    elif tenure.full_since is None:
        tenure.full_since = now

    if writable(local):
        tenure.promoting, tenure.last_position = True, local.position or 0
    elif not (local.role is Role.PRIMARY and local.refusing):  # a full server still serves
        tenure.well_since = None
        if tenure.unwell_since is None:
            tenure.unwell_since = local.at if local.pid == before.pid else now
        return
    tenure.served, tenure.unwell_since = True, None
    if tenure.well_since is None:
        tenure.well_since = now
    elif now >= tenure.well_since + state.settings.ttl:
        tenure.inherited_illness = tenure.has_crashed = False


def ending(turn: Turn, tenure: Tenure) -> Ending | None:
    """Only if somebody could take over."""
    found = _server_failure(turn, tenure) or _full_disk(turn, tenure)
    return found if found and successors(turn.state, tenure, turn.now) else None


def _full_disk(turn: Turn, tenure: Tenure) -> Ending | None:
    """This cause cannot follow unseen: a standby with a full disk says so, and is no successor."""
    limit = turn.state.settings.retry_timeout
    if tenure.full_since is None or not turn.reached(tenure.full_since + limit):
        return None
    reason = f"the disk has been full for {limit:g} s"
    return Ending(reason, DEMOTION_GRACE, hand_over=True, stand_back=True)


def _server_failure(turn: Turn, tenure: Tenure) -> Ending | None:
    state = turn.state
    settings, local = state.settings, state.local
    since = state.looking_since if tenure.unwell_since is None else tenure.unwell_since
    if since is None:
        return None
    crashed = tenure.served and local.pid is None and not state.start_wanted
    symptom, limit = "did not become a primary", settings.retry_timeout
    if tenure.inherited_illness and tenure.last_position:
        symptom = "failed as it had under the last leader, and did not recover"
        limit = max(settings.primary_start_timeout, settings.ttl)
    # Without voters a failover loses commits, so the local server first gets one chance.
    elif crashed and (state.sync or tenure.has_crashed or not settings.primary_start_timeout):
        return Ending("PostgreSQL has stopped", hand_over=True, illness=True)
    elif tenure.served and local.pid is not None and not state.restarting:
        symptom = "could not answer or flush"
    elif not state.sync or state.start_wanted:
        limit = max(settings.primary_start_timeout, limit)
    if not turn.reached(since + limit):
        return None
    reason = f"PostgreSQL {symptom} for {limit:g} s"
    return Ending(reason, hand_over=True, stand_back=True, illness=tenure.last_position > 0)
