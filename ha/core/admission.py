"""A primary that resumes may hold commits that no standby has, and that an election would drop.

A client that read one would see it vanish. So such a server is *gated*: it admits no client until
the voters hold all its WAL.
"""

from ha.core.actions import Admit
from ha.core.state import State, Tenure
from ha.core.turn import Turn


def needs_gate(state: State) -> bool:
    """Of the node that wrote the WAL. With no voters and no strict mode, only it can lead next."""
    sync = state.view.sync
    if not (state.settings.synchronous and sync and sync.leader == state.name):
        return False
    return bool(sync.voters) or state.strict


def starts_gated(state: State, tenure: Tenure) -> bool:
    """A voter that was just elected has only what another node wrote, and so is spared."""
    resumes = tenure.claim is None or tenure.claim.resumes or tenure.last_position > 0
    return resumes and needs_gate(state)


def waits_gated(state: State, now: float) -> bool:
    """Without a permit. Once another node may be the primary, this one is a mere standby."""
    return needs_gate(state) and not state.settings.pause and not state.etcd_lost(now)


def keep_gate(turn: Turn, tenure: Tenure) -> None:
    state = turn.state
    local, sync = state.local, state.view.sync
    if not local.gated or local.position is None:
        return
    if tenure.resumed is None:
        tenure.resumed = turn.now, local.position
    since, position = tenure.resumed
    turn.look_eagerly(since)
    # A clean start with no voter, such as a new cluster's first, is gated only while it starts up.
    alone = tenure.stopped_cleanly and sync is not None and not sync.voters
    if sync is None or alone or not needs_gate(state):
        turn.do(Admit(reason="admitting clients: no other node could be elected"))
        return
    holders = [
        n for n in sync.voters if n in local.senders and local.senders[n].flushed >= position
    ]
    if holders and len(holders) >= sync.copies:
        turn.do(Admit(reason=f"admitting clients: {', '.join(sorted(holders))} caught up"))
    else:
        turn.wait("clients are kept out until a voter holds all of this node's WAL")
