"""Whether this node is the member that its file says. One that is not must touch nothing."""

from ha.core import slots
from ha.core.actions import Exit, Identify
from ha.core.cluster import MEMBERS, Member
from ha.core.local import Data
from ha.core.state import Answerer, State
from ha.core.turn import Turn

TIMEOUT = 1.0
ASK_AGAIN = 1.0


def belongs_here(turn: Turn) -> bool:
    state = turn.state
    view, local = state.view, state.local
    if view.system_id and local.data is Data.READY and local.system_id != view.system_id:
        reason = (
            f"the data directory belongs to system {local.system_id}, "
            f"but this cluster is system {view.system_id}"
        )
        turn.do(Exit(failed=True, reason=reason))
        return False
    if twin := _twin(state):
        alike = f", which PostgreSQL cannot tell from {state.name}," * (twin.name != state.name)
        turn.wait(f"the name {twin.name}{alike} is in use at {twin.api_url}")
    elif _owns_address(turn):
        return True
    if state.stopping and state.answerer is not Answerer.UNKNOWN:
        turn.do(Exit())
    return False


def _has_own_key(state: State) -> bool:
    return state.lease is not None and state.view.leases.get(MEMBERS + state.name) == state.lease.id


def _twin(state: State) -> Member | None:
    """Names that differ only in case or punctuation would share a slot, or count as one voter."""
    own_slot = slots.slot_name(state.name)
    alike = [m for m in state.view.members.values() if slots.slot_name(m.name) == own_slot]
    if _has_own_key(state):
        alike = [member for member in alike if member.name < state.name]  # they came together
    return next((member for member in alike if member.api_url != state.node.api_url), None)


def _owns_address(turn: Turn) -> bool:
    """In etcd, an agent started from a copy of a member's file looks like that member restarted.

    The difference is in who answers at the address that both publish.
    """
    state = turn.state
    name, address = state.name, state.node.api_url
    if _has_own_key(state):
        state.answerer = Answerer.THIS_AGENT
    if state.answerer is Answerer.THIS_AGENT:
        return True
    if turn.reached(state.identified_at + ASK_AGAIN) and turn.do(Identify(name, address, TIMEOUT)):
        state.identified_at = turn.now
    if state.answerer is Answerer.ANOTHER_AGENT:
        turn.wait(f"another agent named {name} answers at {address}: is this a copy of its file?")
    elif state.answerer is Answerer.NOBODY:
        if name not in state.view.members or state.local.pid is not None:
            return True  # some hosts cannot reach their own published address
        turn.wait(
            f"the name {name} is in use, and nobody answers at {address}: its key must expire"
        )
    return False
