"""Correlated faults

The cluster recovers with no operator.
"""

from lab.api import Run, experiment, faults
from lab.field.steps import expect_failover


def power_on(run: Run, host: str) -> None:
    run.cluster[host].container.start()
    run.workloads.keep_probing()


@experiment()
def primary_and_etcd_leader(run: Run) -> None:
    """The primary and etcd's Raft leader lose power together."""
    run.inject(faults.PowerOff("leader,etcd-leader"))
    expect_failover(run)
    run.expect_safe()


@experiment()
def primary_and_restarting_standby(run: Run) -> None:
    """The primary dies for good just as a standby restarts."""
    standby = run.standbys[0]
    run.inject(faults.PowerOff(f"leader,{standby}"))
    power_on(run, standby)
    expect_failover(run)
    run.expect_safe()


@experiment()
def blackout(run: Run) -> None:
    """Every host loses power, and they return in a random order."""
    hosts = sorted({*run.cluster.nodes, *run.cluster.stand.etcd_names})
    run.inject(faults.PowerOff(",".join(hosts)))
    for host in run.random.sample(hosts, len(hosts)):
        power_on(run, host)
        run.sleep(run.random.uniform(0, 2))
    run.expect_safe()
