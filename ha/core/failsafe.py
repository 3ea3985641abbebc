"""The leader's side of failsafe mode: with etcd lost, carry on only if every member agrees."""

from ha.core import slots
from ha.core.actions import CallFailsafe, Publish
from ha.core.cluster import FAILSAFE, LEADER
from ha.core.events import Done, Failed
from ha.core.messages import FailsafeCall
from ha.core.permit import safe_until
from ha.core.state import Round, State, Tenure
from ha.core.turn import Turn
from ha.core.upkeep import renewal_interval

TIMEOUT = 2.0
ATTEMPTS = 2


def keep_list(turn: Turn, tenure: Tenure) -> None:
    state = turn.state
    view, lease = state.view, state.lease
    # A newcomer gave no promise, so it is listed only while the permit rests on the key alone.
    on_key = lease is not None and lease.sent >= tenure.round_at and state.renewing_since is None
    if not state.settings.failsafe_mode or not on_key:
        return
    wanted = {name: member.api_url for name, member in view.members.items()}
    wanted[state.name] = state.node.api_url
    if wanted != view.failsafe:
        reason = f"writing /failsafe: {', '.join(sorted(wanted))}"
        if turn.do(Publish(view.unchanged(LEADER, FAILSAFE), {FAILSAFE: wanted}, reason=reason)):
            tenure.failsafe_sent.update(wanted)


def outlast_etcd(turn: Turn, tenure: Tenure) -> str | None:
    """Runs a round when one is due. Returns why the leader must demote, if it must."""
    state = turn.state
    settings, listed = state.settings, state.view.failsafe
    since = state.renewing_since
    if since is None or not turn.reached(since + settings.retry_timeout):
        tenure.round = None
        return None
    lost = f"the leader key could not be renewed for {settings.retry_timeout:g} s"
    if not settings.failsafe_mode:
        return lost
    if not listed or state.name not in listed or not tenure.served:
        return f"{lost}, and /failsafe does not list this node as a running primary"

    # A write of the list whose outcome is unknown may have added members.
    others = {**tenure.failsafe_sent, **listed}
    del others[state.name]
    if tenure.round is None:
        if not turn.reached(tenure.round_at + renewal_interval(settings)):
            return None
        tenure.round = Round(turn.now, dict.fromkeys(others, 0))
    round_ = tenure.round
    if refused := sorted(name for name, failed in round_.waiting.items() if failed >= ATTEMPTS):
        return f"{lost}, and {', '.join(refused)} did not accept the failsafe call"
    if not round_.waiting:
        tenure.key_until = max(tenure.key_until, safe_until(round_.sent, settings.ttl))
        tenure.round, tenure.round_at = None, round_.sent
        turn.reached(round_.sent + renewal_interval(settings))
        return None
    node = state.node
    call = FailsafeCall(
        node.name, node.conn_url, node.api_url, slots.positions(state), settings.ttl
    )
    for name in list(round_.waiting):
        if name in others:
            turn.do(CallFailsafe(name, others[name], TIMEOUT, call))
        else:
            del round_.waiting[name]
            turn.reached(turn.now + 0.001)
    return None


def note_answer(state: State, action: CallFailsafe, done: Done) -> None:
    tenure = state.tenure
    round_ = tenure.round if tenure else None
    if not tenure or not round_ or done.began < round_.sent or action.name not in round_.waiting:
        return
    if isinstance(done.result, Failed):
        round_.waiting[action.name] += 1
        return
    del round_.waiting[action.name]
    if isinstance(done.result, int):
        tenure.heard_positions[action.name] = done.result
