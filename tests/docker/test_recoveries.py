"""Faults of the archive, real power cuts, and second faults that land in a recovery."""

import pytest

from lab import aiming
from lab.api import Stand, faults

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def lab_stand():
    return Stand(production=True, power_cuts=True)


@pytest.fixture
def run(lab_run):
    lab_run.production()
    yield lab_run
    lab_run.settle()
    lab_run.check_round()
    lab_run.finish(check_replicas=True)
    lab_run.expect_safe()


@pytest.mark.parametrize("mode", ["slow", "hang", "fail"])
def test_a_failover_while_the_archive_is_in_trouble(run, mode):
    old = run.leader
    run.inject(faults.Archive(mode=mode))
    run.sleep(3)
    run.inject(faults.PowerOff(old))
    assert run.wait_for_new_leader(old) != old


def test_a_blackout(run):
    assert run.inject(faults.PowerOff("nodes,etcd")).drops_unsynced


def test_a_power_cut_in_a_promotion(run):
    trap = aiming.Trap(run, "promotion", run.standbys)
    run.inject(faults.PowerOff("leader"))
    trap.spring(faults.PowerOff())
    assert len(run.active) == 2, "a promotion may be over before the cut, but it must be seen"


@pytest.mark.parametrize(("phase", "at"), [("rewind", "node"), ("inconsistent", "source")])
def test_a_power_cut_in_a_rejoin(run, phase, at):
    old = run.leader
    first = run.inject(faults.Partition(old))
    run.wait_for_new_leader(old)
    trap = aiming.Trap(run, phase, [old])
    run.heal(first)
    assert trap.spring(faults.PowerOff(), at=at)
    run.sleep(5)


def test_a_power_cut_in_a_clone(run):
    lost = run.inject(faults.LostDisk("standby"))
    run.sleep(2)
    trap = aiming.Trap(run, "clone", lost.hosts)
    run.heal(lost)
    assert trap.spring(faults.PowerOff())
