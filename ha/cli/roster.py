"""`ha member list` and `ha member remove`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from ha.cli.connection import ETCD_TIMEOUT_S, Connection
from ha.cli.output import Exit, Outcome, Refusal, confirm, names, progress, table
from ha.cli.survey import Survey
from ha.core.cluster import LEADER, MEMBERS, ROSTER, STRICT_FROM, Cluster, Roster
from ha.core.settings import Settings
from ha.core.starvation import END_STRICT_MODE
from ha.etcd.keys import spelled


def _roster(connection: Connection, cluster: Cluster) -> Roster:
    if cluster.roster is None:
        cause = connection.damage_of(cluster, ROSTER) or "etcd has no roster"
        raise Refusal(f"{cause}; a leader that runs this version of `ha` writes it")
    return cluster.roster


async def show_roster(connection: Connection) -> Outcome:
    survey = await connection.survey()
    roster = _roster(connection, survey.cluster)
    present = survey.present
    rows = [
        {
            "name": name,
            "in_roster": name in roster.members,
            "could_vote": roster.members.get(name),
            "in_etcd": name in survey.cluster.members,
            "answers": name in present and survey.nodes[name].answers,
        }
        for name in sorted(roster.members.keys() | present)
    ]
    words: dict[object, str] = {True: "yes", False: "no"}
    header = ("Member", "In roster", "Could vote", "Has a key", "Answers")
    lines = table(header, ([words.get(cell, cell) for cell in row.values()] for row in rows))
    if roster.suspended:
        lines += ["", "`ha failover` has suspended strict mode until a voter returns."]
    return Outcome({"members": rows, "strict_suspended": roster.suspended}, lines)


async def remove_members(connection: Connection, wanted: Sequence[str], yes: bool) -> Outcome:
    survey = await connection.survey()
    cluster = survey.cluster
    roster = _roster(connection, cluster)
    leaving = _removable(survey, roster, wanted)
    rest = replace(roster, members={n: v for n, v in roster.members.items() if n not in leaving})
    stakes = list(_consequences(survey.settings, roster, rest))
    progress(*stakes)
    confirm(f"Remove {names(leaving)} from the roster of {survey.scope}?", yes)

    # A key that lingers goes too, or the leader could take its last words for a reason to rejoin.
    keys = [MEMBERS + name for name in leaving]
    latest = await connection.read()
    if alive := [k for k in keys if latest.revision_of(k) not in (0, cluster.revision_of(k))]:
        raise Refusal(f"an agent has just written {names(alive)}, so it runs; nothing was changed")
    expect = cluster.unchanged(LEADER, ROSTER) | latest.unchanged(*keys)
    changes = {ROSTER: rest, **dict.fromkeys(keys)}
    after = await connection.store.write(expect, changes, ETCD_TIMEOUT_S)
    if after.roster != rest:
        raise Refusal("the leader or the members have just changed; nothing was removed")
    data = {"removed": leaving, "roster": sorted(rest.members), "at_stake": stakes}
    return Outcome(data, [f"Removed {names(leaving)} from the roster."])


def _removable(survey: Survey, roster: Roster, wanted: Iterable[str]) -> list[str]:
    """A killed member's key lingers, so only an answer shows that it lives."""
    leaving = {spelled(name, roster.members) for name in wanted}
    if unknown := leaving - roster.members.keys():
        known = f"it has {names(roster.members) or 'nobody'}"
        raise Refusal(f"the roster has no member called {names(unknown)}; {known}", Exit.USAGE)
    if survey.cluster.leader in leaving:
        raise Refusal(f"{survey.cluster.leader} is the leader; move the lead away first")
    if alive := [name for name in leaving if name in survey.nodes and survey.nodes[name].answers]:
        text = f"the agent still answers on {names(alive)}, and would only rejoin; stop it first"
        if survey.leader and survey.leader.writes_wait:
            text += f". To let writes go on with one copy: {END_STRICT_MODE}"
        raise Refusal(text)
    return sorted(leaving)


def _consequences(settings: Settings, before: Roster, after: Roster) -> Iterator[str]:
    def enough(roster: Roster) -> bool:
        return replace(roster, suspended=False).makes_strict

    yield f"Members that could vote: {sum(after.members.values())} will be left."
    if settings.synchronous and settings.sync_strict:
        yield "synchronous_mode_strict is true, so commits will still wait for a standby."
        yield f"To end that: {END_STRICT_MODE}"
    elif not (settings.synchronous and settings.sync_strict_auto and enough(before)):
        yield "Strict mode is not in force, so durability does not change."
    elif enough(after):
        state = "suspended" if after.suspended else "on"
        yield f"That is enough for strict mode, which stays {state}."
    else:
        yield (
            f"Strict mode ends, as it needs {STRICT_FROM}: whenever no standby is there, commits"
            " will have one copy, and are lost with the primary's disk."
        )
    yield "No data is deleted. A member that comes back joins again once it has caught up."
