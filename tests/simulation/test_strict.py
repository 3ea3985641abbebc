"""Strict mode: the roster, a starved primary, and the gate on one that resumes."""

from dataclasses import replace

import pytest

from ha.core.actions import Admit, Stop
from ha.core.cluster import MEMBERS, ROSTER, Roster
from ha.core.settings import SyncMode, Tags
from lab.simulator.network import ETCD
from tests.support.simulation import cluster, commits_on, kinds, tag, wait_for, writers


def strict(nodes=3, **settings):
    return cluster(nodes, sync_strict_auto=True, **settings)


def acknowledges(world, seconds):
    world.loop.run(0.2)
    since = world.loop.now
    return world.loop.run(seconds, lambda: world.judge.last_commit[1] > since)


def lose(world, *names):
    for name in names:
        world.hosts[name].power_off()


def test_with_both_standbys_dead_it_stays_and_acknowledges_nothing_until_one_returns():
    world = strict()
    lose(world, "b", "c")
    assert not acknowledges(world, 90)
    assert writers(world) == ["a"] and Stop not in kinds(world, "a")
    assert world.hosts["a"].agent.state.blocker.override == "ha member remove b c"
    world.hosts["c"].revive()
    assert acknowledges(world, 2)


@pytest.mark.parametrize("why", ["two members", "nosync", "removed"])
def test_it_is_not_strict_below_three_members_that_could_vote(why):
    world = strict(2 if why == "two members" else 3)
    if why == "nosync":
        tag(world, "c", sync_priority=0)
        world.loop.run(1)
    lose(world, *world.hosts.keys() - {"a"})
    if why == "removed":
        assert not acknowledges(world, 5)
        world.etcd.write({}, {ROSTER: Roster({"a": True, "b": True})})
    world.loop.run(5)
    assert acknowledges(world, 1)


def test_a_patroni_member_that_shuts_down_still_counts():
    world = strict()
    lose(world, "c")
    leaving = replace(world.etcd.view.members["c"], is_ha=False, tags=Tags(sync_priority=0))
    world.etcd.write({}, {MEMBERS + "c": leaving})
    world.loop.run(1)
    assert world.etcd.view.roster.makes_strict


def test_auto_asks_for_one_standby_whatever_the_count():
    world = strict(sync_node_count=2)
    lose(world, "c")
    world.loop.run(4)
    assert acknowledges(world, 1)
    lose(world, "b")
    assert not acknowledges(world, 20)


def test_the_roster_outlasts_a_loss_of_etcds_data():
    world = strict()
    lose(world, "c")
    world.loop.run(5)
    world.lose_etcd_data()
    world.loop.run(5)
    assert world.etcd.view.roster.members.keys() == set("abc")


def test_voters_that_cannot_reach_the_primary_take_over_in_three_seconds():
    world = strict()
    world.network.cut("a", "b", "c")
    assert not acknowledges(world, 1.7)
    wait_for(world, lambda: commits_on(world, "b"), 1.1)


@pytest.mark.parametrize("settings", [{"sync_mode": SyncMode.PRIORITY}, {"sync_node_count": 2}])
def test_one_isolated_voter_is_replaced_and_not_handed_the_lead(settings):
    world = strict(**settings)
    voter = min(world.etcd.view.sync.voters)
    world.network.cut(voter, *world.hosts)
    world.loop.run(5)
    assert acknowledges(world, 1) and Stop not in kinds(world, "a")


def test_a_sole_voter_takes_over_if_it_reaches_another_standby():
    world = strict(sync_mode=SyncMode.PRIORITY)
    [voter] = world.etcd.view.sync.voters
    world.network.cut("a", "b", "c")
    wait_for(world, lambda: commits_on(world, voter), 4)


def test_a_short_cut_moves_nothing():
    world = strict()
    world.network.cut("a", "b", "c")
    world.loop.run(1.5)
    world.network.heal()
    world.settle()
    assert Stop not in kinds(world, "a")


@pytest.mark.parametrize("others", [("b", "c"), (ETCD, "c")], ids=["each other", "etcd"])
def test_voters_that_could_elect_nobody_leave_the_primary_its_reads(others):
    world = strict()
    world.network.cut("a", "b", "c")
    world.network.cut(*others)
    assert not acknowledges(world, 20)
    assert Stop not in kinds(world, "a")


@pytest.mark.parametrize("is_strict", [True, False])
def test_a_primary_that_resumes_is_gated_while_an_election_could_drop_its_wal(is_strict):
    world = cluster(sync_strict_auto=is_strict)
    lose(world, "a", "b", "c")
    server = world.hosts["a"].postgres
    server.wal = server.wal.appended()
    world.hosts["a"].revive()
    wait_for(world, lambda: server.ready and (server.gated or not server.in_recovery), 60)
    wait_for(world, lambda: server.writable, 60)
    assert server.gated
    if is_strict:
        assert not world.loop.run(60, lambda: not server.gated)
        world.hosts["b"].revive()
    wait_for(world, lambda: not server.gated, 40)
    assert Admit in kinds(world, "a")
    assert (
        world.hosts["b"].postgres.wal.holds(server.wal)
        if is_strict
        else not world.etcd.view.sync.voters
    )


def test_a_voter_that_is_elected_is_not_gated():
    world = strict()
    lose(world, "a")
    wait_for(world, lambda: world.hosts["b"].postgres.writable)
    assert not world.hosts["b"].postgres.gated
