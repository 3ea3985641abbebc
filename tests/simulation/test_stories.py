"""The ordinary stories, as the decisions that each node takes."""

import pytest

from ha.core import actions, promises
from ha.core.actions import (
    CallFailsafe,
    Clone,
    Detach,
    Follow,
    Initialize,
    KeepSlots,
    Promote,
    Rejoin,
    StartPrimary,
    Stop,
    Write,
)
from ha.core.cluster import FAILSAFE, LEADER, MEMBERS, SYNC, Sync
from ha.core.events import Failed, Signal
from ha.core.local import StandbyNames
from ha.core.messages import FailsafeCall
from ha.core.settings import SyncMode
from lab.simulator.network import ETCD
from lab.simulator.world import World
from tests.support.simulation import cluster, commits_on, decisions, kinds, wait_for, writers


def test_bootstrap():
    world = World()
    world.settle()
    assert [kind for kind in kinds(world, "a") if issubclass(kind, actions.Change)][:2] == [
        Initialize,
        StartPrimary,
    ]
    assert kinds(world, "b")[:2] == kinds(world, "c")[:2] == [Clone, Rejoin]
    assert world.etcd.view.sync == Sync("a", frozenset("bc"), quorum=1, peer_lease=2)


def test_silent_loss():
    world = cluster()
    world.hosts["a"].power_off()
    assert not world.loop.run(1.7, lambda: world.transcript)
    wait_for(world, lambda: commits_on(world, "b"), 0.8)
    detach, acquire, promote = decisions(world, "b")[:3]
    assert detach == Detach()
    assert acquire.expect.keys() >= {LEADER, SYNC}
    assert acquire.changes[SYNC] == Sync("b", frozenset("c"))
    assert promote == Promote(StandbyNames(frozenset("c"), 1, any_of=True), timeline=2)
    assert kinds(world, "c") == [Detach, Follow]

    world.heal()
    world.settle()
    assert kinds(world, "a") == [Rejoin]


def test_a_crash_is_handed_over():
    world = cluster()
    world.hosts["a"].postgres.kill()
    wait_for(world, lambda: commits_on(world, "b"), 0.5)
    handover = decisions(world, "a")[0]
    assert handover.changes[LEADER] is None
    assert handover.changes[SYNC] == Sync("a", frozenset("bc"), quorum=1, peer_lease=0)


@pytest.mark.parametrize("mode", SyncMode)
@pytest.mark.parametrize("candidate", "bc")
def test_switchover(mode, candidate):
    world = cluster(sync_mode=mode)
    world.switch_over(candidate)
    wait_for(world, lambda: commits_on(world, candidate), 1)
    world.settle()
    changes = [action for action in decisions(world, "a") if isinstance(action, Stop | Rejoin)]
    assert [type(action) for action in changes] == [Stop, Rejoin]
    assert changes[0].planned
    assert world.etcd.view.request is None


def test_a_stopping_agent_hands_over_before_it_exits():
    world = cluster()
    world.hosts["a"].agent.signal(Signal.SHUT_DOWN)
    wait_for(world, lambda: commits_on(world, "b"), 0.6)
    assert kinds(world, "a") == [Stop, Write, actions.Exit]


def test_a_lost_standby_is_unlisted_and_nobody_else_notices():
    world = cluster()
    world.hosts["c"].power_off()
    world.loop.run(3)
    assert kinds(world, "a") == [actions.SetNames, Write]
    assert world.etcd.view.sync == Sync("a", frozenset("b"), quorum=0, peer_lease=6)
    assert kinds(world, "b") == []


# Failsafe mode, without a peer lease so that only its own rules act.


def stays_primary(world, seconds):
    return not world.loop.run(seconds, lambda: writers(world) != ["a"])


def spy(world, kind):
    seen, record = [], world.record

    def note(host, action):
        if isinstance(action, kind):
            seen.append((world.loop.now, host.name, action))
        record(host, action)

    world.record = note
    return seen


def test_failsafe_lists_every_member_and_is_written_only_on_change():
    world = cluster(peer_lease=0)
    before = world.etcd.view
    assert before.failsafe == {name: host.node.api_url for name, host in world.hosts.items()}
    world.loop.run(25)
    assert world.etcd.view.revision_of(FAILSAFE) == before.revision_of(FAILSAFE)
    world.hosts["c"].power_off()
    wait_for(world, lambda: world.etcd.view.failsafe.keys() == {"a", "b"}, 35)


def test_without_etcd_no_standby_promotes():
    world = cluster(peer_lease=0)
    world.etcd.up = False
    world.hosts["a"].power_off()
    assert not world.loop.run(70, lambda: writers(world))


def test_failsafe_asks_everyone_at_once_on_every_cycle():
    world = cluster(peer_lease=0)
    calls = spy(world, CallFailsafe)
    world.etcd.up = False
    assert stays_primary(world, 65)
    to_b, to_c = ([at for at, _, call in calls if call.name == name] for name in "bc")
    assert to_b == to_c
    assert len(to_b) == 5


def test_failsafe_is_not_content_with_a_majority():
    world = cluster(5, peer_lease=0)
    calls = spy(world, CallFailsafe)
    world.etcd.up = False
    world.hosts["e"].power_off()
    assert not stays_primary(world, 25)
    assert [call.name for _, _, call in calls].count("e") == 2
    assert Stop in kinds(world, "a")


@pytest.mark.parametrize(("delay", "survives"), [(1, True), (5, False)])
def test_failsafe_with_a_slow_member(delay, survives):
    world = cluster(peer_lease=0)
    world.etcd.up = False
    world.network.delays["c"] = delay
    assert stays_primary(world, 45) == survives


@pytest.mark.parametrize("listed", [None, {"b": "http://b.invalid:8008"}])
def test_failsafe_demotes_a_leader_that_is_not_listed(listed):
    world = cluster(peer_lease=0)
    world.hold(lambda _, action: isinstance(action, Write) and FAILSAFE in action.changes)
    world.etcd.write({}, {FAILSAFE: listed})
    world.loop.run(0.1)
    world.etcd.up = False
    assert not stays_primary(world, 21)


def test_failsafe_keeps_a_single_node_running():
    world = cluster(1, peer_lease=0)
    world.etcd.up = False
    assert stays_primary(world, 65)


def test_failsafe_answers():
    world = cluster(peer_lease=0)
    call = CallFailsafe("", "", 2, FailsafeCall("c", "postgres://c.invalid:5432", ""))
    primary, standby = world.hosts["a"].agent, world.hosts["b"].agent
    assert standby.answer(call) == standby.state.local.position > 0
    assert primary.answer(call) == Failed(promises.FailsafeAnswer.LEADING.value)
    standby = cluster(failsafe_mode=False).hosts["b"].agent
    assert standby.answer(call) == Failed(promises.FailsafeAnswer.MODE_OFF.value)


def test_a_failsafe_promise_outlasts_the_key_and_then_lapses():
    world = cluster(peer_lease=0)
    calls = spy(world, CallFailsafe)
    world.network.cut("a", ETCD)
    assert stays_primary(world, 45)
    assert world.etcd.view.leader is None
    world.hosts["a"].power_off()
    wait_for(world, lambda: world.etcd.view.leader, 35)
    assert 29.5 < world.loop.now - calls[-1][0] < 32


def test_failsafe_carries_slot_positions_both_ways():
    world = cluster(peer_lease=0)
    calls, kept = spy(world, CallFailsafe), spy(world, KeepSlots)
    world.etcd.up = False
    published = world.etcd.view.status.position
    world.loop.run(45)
    sent = {call.call.slots["a"] for _, _, call in calls}
    advanced = [action.slots["a"] for _, name, action in kept if name == "b"][-1]
    assert advanced in sent
    assert advanced > published
    assert world.hosts["a"].agent.state.tenure.heard_positions["b"] > published


def test_a_node_missing_from_failsafe_never_campaigns():
    world = cluster(peer_lease=0, sync_mode=SyncMode.OFF)
    world.hosts["a"].power_off()
    world.etcd.write({}, {FAILSAFE: {name: world.hosts[name].node.api_url for name in "ac"}})
    wait_for(world, lambda: writers(world), 40)
    assert writers(world) == ["c"]
    assert Write not in kinds(world, "b")


def test_a_listed_member_counts_though_its_key_is_gone():
    world = cluster(peer_lease=0, sync_mode=SyncMode.OFF)
    world.network.cut("c", ETCD)
    world.etcd.write({}, {MEMBERS + "c": None})
    world.network.wal_stalled.add("b")
    world.hold(lambda _, action: isinstance(action, Write) and FAILSAFE in action.changes)
    world.etcd.write({}, {FAILSAFE: {n: host.node.api_url for n, host in world.hosts.items()}})
    world.loop.run(1)
    world.hosts["a"].power_off()
    world.network.wal_stalled.clear()
    wait_for(world, lambda: writers(world) == ["b"], 45)
    assert world.hosts["b"].postgres.wal.holds(world.hosts["c"].postgres.wal)


# Faults that seeded schedules found.


def test_a_deposed_primarys_longer_wal_does_not_block_the_last_leader():
    world = cluster(2)
    world.fence_works = False
    world.isolate("a")
    wait_for(world, lambda: commits_on(world, "b"))
    world.hosts["b"].power_off()
    world.loop.run(35)
    world.hosts["a"].power_off()
    world.network.heal()
    world.hosts["a"].revive()
    world.loop.run(3)
    world.heal()
    world.settle()
    assert writers(world) == ["b"]


def test_a_new_leader_is_not_held_to_its_predecessors_position():
    world = cluster()
    world.network.wal_stalled.update("bc")
    world.loop.run(1)
    world.hosts["a"].postgres.kill()
    wait_for(world, lambda: world.etcd.view.leader == "b")
    assert world.etcd.view.status.position <= world.hosts["b"].postgres.wal.end


def test_a_fenced_server_is_not_restarted_under_the_fired_guard():
    world = cluster(2, sync_mode=SyncMode.OFF)
    world.switch_over("b")
    wait_for(world, lambda: Promote in kinds(world, "b"))
    world.loop.run(0.02)
    world.hosts["b"].kill_guard()
    world.settle()
    assert Stop not in kinds(world, "b")


def test_a_winner_that_crashes_before_it_leaves_an_old_timeline_resumes():
    world = cluster()
    world.network.wal_stalled.update("bc")
    world.hosts["a"].power_off()
    wait_for(world, lambda: writers(world) == ["b"])
    world.loop.run(0.5)
    world.hosts["b"].power_off()
    wait_for(world, lambda: world.etcd.view.leader == "c", 40)
    world.hosts["c"].power_off()
    world.heal()
    world.settle()
    assert world.etcd.view.history[-1].new_leader == "c"


def test_a_leader_whose_disk_went_back_in_time_does_not_resume():
    world = cluster(2)
    world.switch_over("b")
    wait_for(world, lambda: commits_on(world, "b"))
    world.settle()
    server = world.hosts["b"].postgres
    snapshot = server.wal
    world.loop.run(1)
    world.hosts["a"].freeze_agent()
    world.hosts["b"].power_off()
    server.wal = snapshot
    world.heal()
    world.settle()
    assert writers(world) == ["a"]
