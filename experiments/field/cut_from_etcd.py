"""The leader is cut from etcd only

With failsafe mode, no outage. Without, it demotes, and its higher position vetoes no election.
"""

from lab.api import Run, experiment, faults
from lab.field.steps import expect_failover, expect_no_outage


@experiment(settings={"failsafe_mode": True})
def etcd_cut_failsafe(run: Run) -> None:
    """Drops the leader's traffic to etcd for longer than `ttl`."""
    run.inject(faults.Partition("leader", peers="etcd"))
    run.sleep(run.settings.ttl + 5)
    expect_no_outage(run)


@experiment(settings={"failsafe_mode": False})
def etcd_cut_no_failsafe(run: Run) -> None:
    """The same without failsafe mode. Replication is cut too, so that the leader gets ahead."""
    run.inject(faults.Partition("leader", peers="etcd"))
    run.inject(faults.Partition("leader", peers="nodes", port=5432))
    expect_failover(run)
    run.expect_safe()
