"""A useless primary is replaced once, whether or not the cause follows the lead."""

import pytest

from ha.core.actions import Promote, Write
from ha.core.settings import SyncMode
from lab.simulator.faults import crash_every_primary
from tests.support.simulation import cluster, commits_on, kinds, wait_for


def test_a_full_disk_moves_the_lead_to_a_standby_with_room():
    world = cluster()
    world.hosts["a"].postgres.disk_full = world.hosts["b"].postgres.disk_full = True
    assert not world.loop.run(world.settings.retry_timeout - 1, lambda: world.judge.takeovers)
    wait_for(world, lambda: commits_on(world, "c"), 3)
    world.loop.run(60)
    assert world.judge.takeovers == 1


def test_the_lead_stays_when_every_disk_is_full():
    world = cluster()
    for host in world.hosts.values():
        host.postgres.disk_full = True
    world.loop.run(60)
    assert world.judge.takeovers == 0 and world.hosts["a"].postgres.writable


def test_a_crash_that_follows_the_lead_moves_it_once():
    world = cluster()
    crash_every_primary(world, world.hosts["a"], 90)
    world.loop.run(90)
    world.settle()
    assert world.judge.takeovers == 1


def test_a_leader_that_has_been_well_for_ttl_hands_a_crash_over_again():
    world = cluster()
    world.hosts["a"].postgres.kill()
    world.loop.run(world.settings.ttl + 2)
    world.hosts["b"].postgres.kill()
    wait_for(world, lambda: commits_on(world, "a") or commits_on(world, "c"), 0.5)


def test_a_leader_that_inherited_an_illness_and_stays_down_is_replaced_in_the_end():
    world = cluster(primary_start_timeout=40)
    world.hosts["a"].postgres.kill()
    world.loop.run(5)
    world.hosts["b"].postgres.hung = True
    assert not world.loop.run(38, lambda: world.judge.takeovers > 1)
    wait_for(world, lambda: world.judge.takeovers == 2)


def test_an_asynchronous_primary_is_restarted_once_and_then_replaced():
    world = cluster(sync_mode=SyncMode.OFF)
    server = world.hosts["a"].postgres
    server.kill()
    world.loop.run(5)
    assert server.writable
    server.kill()
    wait_for(world, lambda: world.judge.takeovers == 1, 2)


@pytest.mark.parametrize("step", [Write, Promote])
def test_a_winner_that_restarts_with_less_wal_is_never_promoted(step):
    world = cluster()
    winner = world.hosts["b"].postgres
    earlier = winner.wal
    world.loop.run(1)
    world.hosts["a"].power_off()
    wait_for(world, lambda: step in kinds(world, "b"))
    winner.kill()
    winner.wal = earlier
    world.loop.run(30)  # the judge raises if it leads without a commit
    assert not winner.writable
