"""A delayed standby gives up its delay only when no other node can lead."""

from dataclasses import replace

from ha.core.actions import Detach
from ha.core.settings import SyncMode
from tests.support.simulation import cluster, commits_on, wait_for


def delay(world, name):
    host = world.hosts[name]
    host.node = replace(host.node, delayed=True)
    host.retag(host.node.tags)
    world.loop.run(2)


def test_it_outwaits_a_candidate_that_is_slow_to_replay():
    world = cluster()
    delay(world, "b")
    world.hosts["c"].postgres.replay_delay = 5
    world.loop.run(1)
    world.hosts["a"].power_off()
    agent = world.hosts["b"].agent

    def undelays():
        return Detach(undelay=True) in agent.state.running.values()

    wait_for(world, lambda: undelays() or commits_on(world, "c"), 15)
    assert commits_on(world, "c")


def test_it_is_not_chosen_as_the_only_voter():
    world = cluster(sync_mode=SyncMode.PRIORITY)
    [voter] = world.etcd.view.sync.voters
    delay(world, voter)
    assert world.etcd.view.sync.voters == {"b", "c"} - {voter}
