"""What a forced failover could lose. Pure."""

import shlex
from collections.abc import Iterator

from ha.cli.output import names, size
from ha.cli.strictness import strictness_under
from ha.cli.survey import Node, Survey
from ha.core.cluster import Roster
from ha.core.roster import is_lone_survivor
from ha.core.starvation import END_STRICT_MODE
from ha.rest.guarantee import Strictness


def at_stake(survey: Survey, candidate: Node) -> Iterator[str]:
    """Sentences for the operator, from all that can be seen."""
    yield from _past_commits(survey, candidate)
    yield from _future_commits(survey, candidate)


def _future_commits(survey: Survey, candidate: Node) -> Iterator[str]:
    """Without a roster, any member that answers may be a voter."""
    name, roster = candidate.name, survey.cluster.roster
    others = [node.name for node in survey.nodes.values() if node.answers and node is not candidate]
    if not is_lone_survivor(roster or Roster(dict.fromkeys(others, True)), others):
        return
    strictness, alone = strictness_under(survey, candidate), f"{name} is a lone survivor"
    if strictness is Strictness.ON and survey.settings.sync_strict:
        yield f"{alone}, and synchronous_mode_strict is true: writes will wait for a standby."
        yield f"To let them go on with one copy: {END_STRICT_MODE}"
    elif strictness is Strictness.ON:
        yield f"{alone}, so this suspends synchronous_mode_strict: auto until a voter returns."
        yield "Until then commits will have one copy."
    else:
        yield f"{alone}: commits will have one copy until a standby returns."


def _past_commits(survey: Survey, candidate: Node) -> Iterator[str]:
    name, mine, leader = candidate.name, candidate.latest, survey.leader
    if leader and leader.is_primary and candidate.streams:
        yield f"{leader.name} is running, and {name} streams: a clean handover loses nothing."
        yield "If the old leader fails on the way, the commits that were not yet sent can be lost."
        command = f"ha switchover --candidate {shlex.quote(name)}"
        yield f"`{command}` does the same, and keeps the safety checks."
        return
    losses = []
    if loses := candidate.own(str, "blocker", "loses"):
        yield f"{name} waits because {candidate.own(str, 'blocker', 'reason')}."
        losses.append(loses)
    if mine.position is None:
        losses.append(f"an unknown amount: {name} does not know its position")
    elif lag := survey.lag(mine.position):
        losses.append(f"at least {size(lag)} of WAL that the last leader wrote")
    others = [node for node in survey.nodes.values() if node is not candidate]
    for other in (node.latest for node in others if node.answers):
        if other.timeline > mine.timeline > 0:
            losses.append(f"all of timeline {other.timeline}, which {other.name} is on")
        elif mine.position and (ahead := (other.position or 0) - mine.position) > 0:
            losses.append(f"{size(ahead)} of WAL that {other.name} has and {name} lacks")
    silent = {node.name for node in others if not node.answers or node.latest.position is None}
    if sync := survey.cluster.sync:
        silent |= {sync.leader, *sync.voters} - survey.nodes.keys() - {""}
    if silent:
        losses.append(f"any commit held only by {names(silent)}, whose position is unknown")
    if losses:
        yield f"A failover to {name} can lose:"
        yield from (f"  - {loss}" for loss in losses)
    else:
        yield f"No member that answers is ahead of {name}; commits held only elsewhere are lost."
