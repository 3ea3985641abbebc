"""Each rule of the protocol, with a story that holds on the core and fails without the rule.

`a` leads at the start of every story.
"""

from dataclasses import dataclass, replace

import pytest

from ha.core import (
    candidacy,
    endings,
    follower,
    key,
    observe,
    permit,
    promises,
    voters,
)
from ha.core.actions import Action, Leased, Poll, Write
from ha.core.cluster import LEADER, MEMBERS, SYNC
from ha.core.messages import Seal
from ha.core.settings import SyncMode
from lab.simulator.loop import Violation
from lab.simulator.network import ETCD
from tests.support.simulation import (
    cluster,
    commits_on,
    hold_heartbeats,
    hold_writes,
    mutate,
    restart_agent,
    tag,
    wait_for,
    writers,
)


@dataclass
class Case:
    story: object
    breaks: str
    edits: tuple
    setup: dict


CASES = {}


def mutant(breaks, *edits, **setup):
    def register(story):
        CASES[story.__name__] = Case(story, breaks, edits, setup)
        return story

    return register


def depose_a_and_hold_bs_acquisition(world):
    """`a` goes on committing for whoever streams from it."""
    world.fence_works = False
    tag(world, "c", failover_priority=0)
    acquisition = hold_writes(world, "b")
    world.hosts["a"].freeze_agent()
    wait_for(world, lambda: acquisition.held)
    return acquisition


def stall(world, *names):
    world.network.wal_stalled.update(names)
    world.loop.run(0.4)


def lose(world, *names):
    for name in names:
        world.hosts[name].power_off()
    world.loop.run(8)


def rest_the_permit_on_b(world):
    world.network.cut("a", ETCD, "c")
    world.loop.run(2.5)


def cut_off_a(world):
    world.isolate("a")
    world.loop.run(8)


def hold_a_declaration(world):
    declaration = hold_writes(world, "a")
    world.configure(peer_lease=2)
    wait_for(world, lambda: declaration.held)
    declaration.active = False
    return declaration


def freeze_a_as_it_writes(world, key):
    def freeze(host, action):
        if host.name == "a" and isinstance(action, Write) and key in action.changes:
            host.freeze_agent()

    world.on_decision = freeze


def expect_calm(world, seconds):
    if world.loop.run(seconds, lambda: writers(world) != ["a"]):
        raise Violation("calm", "a healthy primary was stopped")


def expect_commit(world, name, seconds):
    if not world.loop.run(seconds, lambda: commits_on(world, name)):
        raise Violation("speed", f"{name} acknowledged nothing within {seconds} s")


# The voters and taking over

FORGET_SEAL = promises.resume_seal, "if first.sync and", "if False and"
KEY_ALONE = candidacy.acquire, "Write(election.basis,", "Write(view.unchanged('leader'),"
SKIP_ASKING = candidacy._ask_and_seal, "len(free) < sync.quorum", "False"
SKIP_GUARD = voters.write_proposal, "not permit.guard_agrees(state, tenure)", "False"


@mutant(
    "durability",
    (follower._steer, "state.sealed or (", "("),
    (promises.sealed_position, "local.final_position", "local.position"),
)
def no_seal(world):
    acquisition = depose_a_and_hold_bs_acquisition(world)
    world.network.cut("b", "c")
    world.loop.run(0.5)
    acquisition.release()
    world.loop.run(2)


@mutant("durability", FORGET_SEAL)
def forget_seal(world):
    acquisition = depose_a_and_hold_bs_acquisition(world)
    restart_agent(world, "c")
    world.loop.run(0.5)
    acquisition.release()
    world.loop.run(2)


@mutant(
    "durability", SKIP_ASKING, (candidacy._stand_as_voter, "len(sealed) < sync.quorum", "False")
)
def no_quorum(world):
    """Two defences, both dropped: the count when asking, and the count of seals."""
    stall(world, "b")
    lose(world, "a", "c")


@mutant("durability", KEY_ALONE, peer_lease=0, failsafe_mode=False)
def no_cas(world):
    """Two defences, both dropped: the revisions of /sync and of /initialize."""
    tag(world, "c", failover_priority=0)
    acquisition = hold_writes(world, "b")
    world.hosts["a"].power_off()
    world.drop_leader_key()
    wait_for(world, lambda: acquisition.held)
    world.network.cuts.add((ETCD, "b"))
    world.hosts["a"].revive()
    wait_for(world, lambda: commits_on(world, "a"))
    world.hosts["a"].power_off()
    world.drop_leader_key()
    acquisition.release()
    world.network.heal()
    world.loop.run(3)


@mutant("durability", (candidacy._stand_as_voter, "others if level else frozenset()", "others"))
def keep_voters(world):
    stall(world, "c")
    world.hosts["a"].power_off()
    wait_for(world, lambda: world.etcd.view.leader == "b")
    world.hosts["b"].power_off()
    world.loop.run(40)


@mutant(
    "durability",
    (
        voters._step_towards,
        "goal = listing(state.name, target)",
        "goal = listing(state.name, target if sync.voters else"
        " replace(target, names=frozenset(sorted(target.names)[:1])))",
    ),
    sync_mode=SyncMode.OFF,
)
def list_early(world):
    world.configure(sync_mode=SyncMode.QUORUM)
    wait_for(world, lambda: world.etcd.view.sync and world.etcd.view.sync.voters)
    hold_writes(world, "a")
    stall(world, "b")
    lose(world, "a", "c")
    world.loop.run(30)


@mutant("durability", (voters.caught_up, ">= position", ">= 0"))
def no_catch_up(world):
    stall(world, "c")
    tag(world, "b", sync_priority=0)
    world.loop.run(0.5)
    lose(world, "a", "b")


@mutant("durability", (voters._step_towards, "if covers(sync, target):", "if True:"))
def ssn_outgrows(world):
    tag(world, "c", sync_priority=0)
    wait_for(world, lambda: world.etcd.view.sync.voters == {"b"})
    hold_writes(world, "a")
    tag(world, "c", sync_priority=1)
    stall(world, "b")
    lose(world, "a", "c")


@mutant(
    "durability",
    (
        voters._step_towards,
        "if covers(sync, target):",
        "if covers(sync, target) or not target.count:",
    ),
)
def relax_first(world):
    hold_writes(world, "a")
    tag(world, "b", sync_priority=0)
    tag(world, "c", sync_priority=0)
    stall(world, "b", "c")
    lose(world, "a")


# The rules of the peer lease


@mutant("one writer", (observe._finished, "NEVER), done.began)", "NEVER), now)"))
def the_leader_counts_from_sending(world):
    world.network.cut("a", ETCD)
    world.network.delays.update(b=0.7, c=0.7)
    world.loop.run(2)
    world.network.delays.clear()
    cut_off_a(world)


@mutant("one writer", (promises.accept_heartbeat, "state.promised_at = now", "pass"))
def a_voter_counts_from_its_last_heartbeat(world):
    world.loop.run(1.5)
    cut_off_a(world)


@mutant("one writer", (observe.begin, "promised_at=now", "promised_at=0"))
def a_voter_counts_from_its_own_start(world):
    rest_the_permit_on_b(world)
    world.isolate("a")
    restart_agent(world, "b")
    world.loop.run(4)


@mutant("one writer", (permit.deadline, "sync.peer_lease", "state.settings.peer_lease"))
def the_lease_is_the_one_in_sync(world):
    hold_writes(world, "a")
    world.configure(peer_lease=6)
    world.loop.run(0.5)
    cut_off_a(world)


@mutant("speed", (promises.accept_heartbeat, " or sync.leader != heartbeat.leader", ""))
def only_the_leaders_heartbeats_count(world):
    stale = hold_heartbeats(world, "c")
    world.loop.run(1)
    stale.active = False
    world.hosts["a"].power_off()
    wait_for(world, lambda: world.etcd.view.leader == "b" and world.etcd.view.sync.peer_lease)
    world.hosts["b"].power_off()
    world.loop.after(4, stale.release)
    if not world.loop.run(7, lambda: world.etcd.view.leader == "c"):
        raise Violation("speed", "a's old heartbeats held up the election")


@mutant(
    "calm",
    (voters.lease_for, "0 if turn.reached(", "0 if sync.peer_lease and turn.reached("),
    peer_lease=0,
)
def declared_only_on_promises(world):
    hold_heartbeats(world, "b", "c")
    world.configure(peer_lease=2)
    expect_calm(world, 5)


@mutant("declaration", (voters.lease_for, " and state.known[name].is_ha", ""))
def declared_only_if_every_voter_understands(world):
    view, key = world.etcd.view, MEMBERS + "c"
    world.hosts["c"].freeze_agent()
    world.etcd.write({}, {key: Leased(replace(view.members["c"], is_ha=False), view.leases[key])})
    world.loop.run(0.5)
    if world.etcd.view.sync.peer_lease:
        raise Violation("declaration", "a voter that cannot promise is under a peer lease")


@mutant("one writer", (permit.binding_leases, "*tenure.unconfirmed", ""), peer_lease=0)
def an_unconfirmed_write_binds(world):
    declaration = hold_a_declaration(world)
    world.isolate("a")
    declaration.release()
    world.loop.run(4)


@mutant("one writer", SKIP_GUARD, peer_lease=0)
def the_guard_confirms_before_a_write(world):
    freeze_a_as_it_writes(world, SYNC)
    world.configure(peer_lease=2)
    world.loop.run(5)


@mutant(
    "calm",
    (Action.lane.fget, "self.LANE", "self.name if hasattr(self, 'heartbeat') else self.LANE"),
)
def no_heartbeat_waits_for_another(world):
    world.network.cut("a", ETCD)
    lost = hold_heartbeats(world, "b", "c")
    wait_for(world, lambda: len(lost.held) == 2)
    lost.active = False
    expect_calm(world, 4)


@mutant("calm", (voters.lease_for, "SOLE_VOTER_FACTOR", "1"), nodes=2)
def a_sole_voter_triples_the_lease(world):
    world.loop.run(1)
    world.hosts["b"].power_off()
    world.etcd.up = False
    world.loop.after(3.5, world.etcd.resume)
    expect_calm(world, 8)


@mutant(
    "calm", (voters.lease_for, "0 if turn.reached(", "0 if not sync.peer_lease and turn.reached(")
)
def withdrawn_when_short_of_promises(world):
    hold_heartbeats(world, "b", "c")
    expect_calm(world, 5)


@mutant("calm", (voters.lease_for, "settings.pause or ", ""))
def withdrawn_before_a_pause(world):
    world.configure(pause=True)
    world.loop.run(0.5)
    world.hosts["a"].kill_agent()
    expect_calm(world, 40)


@mutant("one writer", (voters.write_proposal, "(LEADER, SYNC)", "(LEADER)"), peer_lease=0)
def a_write_compares_sync(world):
    declaration = hold_a_declaration(world)
    wait_for(world, lambda: world.etcd.view.sync.peer_lease)
    world.configure(peer_lease=0)
    world.loop.run(0.5)
    world.isolate("a")
    declaration.release()
    world.loop.run(4)


@mutant("one writer", (voters.write_proposal, "(LEADER, SYNC)", "(SYNC)"), failsafe_mode=False)
def a_write_compares_the_key(world):
    writes = hold_writes(world, "a")
    world.network.cut("a", "b", "c")
    wait_for(world, lambda: writes.held)
    world.drop_leader_key()
    writes.held.pop()()
    world.loop.run(0.05)
    cut_off_a(world)


@mutant(
    "one writer",
    (endings.step_down, "state.local.pid is not None and not left_running", "False"),
    (key.release_key, " or state.local.role is Role.PRIMARY", ""),
)
def a_handover_waits_for_the_backends(world):
    """Two defences, both dropped: the tenure outlasts the server, and so does the key."""
    freeze_a_as_it_writes(world, LEADER)
    world.switch_over("b")
    world.loop.run(4)


@mutant("speed", (key.release_key, "replace(sync, peer_lease=0)", "sync"))
def a_handover_withdraws_the_lease(world):
    world.hosts["a"].postgres.kill()
    expect_commit(world, "b", 1)


# The races


@mutant("one writer", SKIP_GUARD, nodes=4, peer_lease=8)
def race_1_the_guard_rests_on_an_unlisted_voter(world):
    lost = hold_heartbeats(world, "c", "d")
    wait_for(world, lambda: lost.held)
    world.loop.run(0.01)
    freeze_a_as_it_writes(world, SYNC)
    tag(world, "b", sync_priority=0)
    world.loop.run(10)


@mutant(
    "one writer",
    (key.holds_key, " and view.leases.get(LEADER) == lease.id", ""),
    (observe._saw_cluster, " and view.leases.get(LEADER) == lease.id", ""),
    peer_lease=0,
)
def race_2_a_declaration_outlives_its_agent(world):
    declaration = hold_a_declaration(world)
    hold_heartbeats(world, "b", "c")
    restart_agent(world, "a")
    world.loop.run(0.3)
    world.isolate("a")
    declaration.release()
    world.loop.run(4)


@mutant(
    "one writer",
    (observe.begin, "promised_at=now", "promised_at=now - 2 * node.settings.peer_lease"),
    nodes=2,
)
def race_3_a_restarted_voter_assumes_a_short_lease(world):
    """The mutant's assumed promise lasts the configured lease, a third of the declared one."""
    hold_heartbeats(world, "b")
    world.configure(pause=True)
    wait_for(world, lambda: not world.etcd.view.sync.peer_lease)
    restart_agent(world, "b")
    world.configure(pause=False)
    wait_for(world, lambda: world.etcd.view.sync.peer_lease)
    cut_off_a(world)


@mutant(
    "one writer",
    FORGET_SEAL,
    SKIP_ASKING,
    (candidacy._ask_and_seal, "if not turn.reached(", "if False and not turn.reached("),
    (
        observe._finished,
        "Report) else None",
        "Report) else state.election.reports.get(action.name)",
    ),
    failsafe_mode=False,
)
def race_4_a_sealed_voter_restarts_and_promises(world):
    """Three defences, all dropped: the seal survives, a candidate is free before it seals
    anyone, and it forgets the report of a voter that stopped answering."""
    tag(world, "c", failover_priority=0)
    world.hold(lambda _, action: isinstance(action, Poll) and action.name == "a")
    world.network.cut("a", ETCD)
    deaf = hold_heartbeats(world, "c")
    world.loop.run(2.2)
    world.network.wal_stalled.update("bc")
    world.drop_leader_key()
    world.loop.run(0.3)
    world.network.cut("b", "c")
    restart_agent(world, "c")
    deaf.active = False
    world.loop.run(0.3)
    hold_heartbeats(world, "b")
    world.loop.run(4)


@mutant("durability", (promises.accept_seal, " or seal.revision < highest", ""))
def race_5_an_old_seal_arrives_late(world):
    acquisition = depose_a_and_hold_bs_acquisition(world)
    world.network.cut("b", "c")
    world.loop.run(0.01)
    old = Seal(world.etcd.view.revision_of(SYNC) - 1, 2)
    world.hosts["c"].agent.answer(Poll("c", "", 1, old))
    world.loop.run(0.5)
    acquisition.release()
    world.loop.run(2)


@mutant("one writer", KEY_ALONE, sync_mode=SyncMode.OFF)
def race_6_the_key_comes_and_goes(world):
    tag(world, "c", failover_priority=0)
    world.loop.run(31)  # a new agent assumes a failsafe promise
    recreation, acquisition = hold_writes(world, "a"), hold_writes(world, "b")
    world.network.cut("a", "b")
    world.drop_leader_key()
    wait_for(world, lambda: acquisition.held)
    recreation.release()
    world.network.heal()
    wait_for(world, lambda: world.etcd.view.leader == "a")
    world.loop.run(1)
    world.network.cut("a", ETCD)
    wait_for(world, lambda: world.etcd.view.leader is None, 40)
    acquisition.release()
    world.loop.run(4)


@pytest.mark.parametrize("name", CASES)
def test_the_core_survives(name):
    case = CASES[name]
    world = cluster(**case.setup)
    case.story(world)
    world.heal()
    world.settle()


@pytest.mark.parametrize("name", CASES)
def test_the_mutant_is_caught(name, monkeypatch):
    case = CASES[name]
    world = cluster(**case.setup)
    mutate(monkeypatch, *case.edits)
    with pytest.raises(Violation) as caught:
        case.story(world)
    assert caught.value.rule == case.breaks
