"""Replication slots. Every node keeps one for every other member, since any may lead next."""

import re
from functools import lru_cache

from ha.core.actions import KeepSlots
from ha.core.state import State
from ha.core.turn import Turn


@lru_cache(maxsize=256)
def slot_name(member: str) -> str:
    def escape(match: re.Match[str]) -> str:
        return "_" if match[0] in "-." else f"u{ord(match[0]):04d}"

    return re.sub("[^a-z0-9_]", escape, member.lower())[:63]


def note_members(state: State, now: float) -> None:
    """A member's slot outlives its key by `member_slots_ttl`, across leaders too."""
    view = state.view
    present = {slot_name(name) for name, member in view.members.items() if not member.tags.nostream}
    if state.tenure is None and view.leader:
        state.slot_seen = dict.fromkeys(view.status.retain_slots, now)
    oldest = now - state.settings.member_slots_ttl
    state.slot_seen = {name: seen for name, seen in state.slot_seen.items() if seen > oldest}
    state.slot_seen.update(dict.fromkeys(present, now))


def positions(state: State) -> dict[str, int]:
    """The leader's slots, and its own place for the day that it rejoins."""
    logical, recorded = state.node.logical_slots, state.view.status.slots
    kept = state.slot_seen.keys() | state.node.permanent_slots | logical
    found = {name: recorded[name] for name in logical & recorded.keys()}  # a lost one stays known
    found.update((name, position) for name, position in state.local.slots.items() if name in kept)
    if state.local.position and state.node.use_slots:
        found[slot_name(state.name)] = state.local.position
    return found


def _advance_to(state: State) -> dict[str, int]:
    if state.tenure:
        # A cascading standby never connects to its slot on the leader.
        return {
            slot_name(name): max(member.position or 0, state.tenure.heard_positions.get(name, 0))
            for name, member in state.known.items()
            if member.tags.replicatefrom
        }
    promise = state.failsafe_promise
    if promise and promise.call and promise.since > state.view_sent:
        return dict(promise.call.slots)
    return dict(state.view.status.slots)


def keep_slots(turn: Turn) -> None:
    state = turn.state
    local = state.local
    if not state.node.use_slots or not local.answering or not state.has_view:
        return
    names = (state.slot_seen.keys() | state.node.permanent_slots) - {slot_name(state.name)}
    situation = (local.pid, local.role, names)
    if situation == state.slots_kept and not turn.reached(
        state.slots_at + state.settings.loop_wait
    ):
        return
    advance = _advance_to(state)
    # Without a leader, missing member keys say nothing about who is gone.
    drop_others = not state.settings.pause and state.view.leader is not None
    existed = state.node.logical_slots.intersection(state.view.status.slots)
    following = drop_others and local.streaming and state.view.leader != state.name
    if turn.do(
        KeepSlots({name: advance.get(name) for name in names}, drop_others, following, existed)
    ):
        state.slots_kept, state.slots_at = situation, turn.now
