"""etcd misleads

No outage, and `ha doctor` says when a failover is impossible.
"""

from lab.api import Run, experiment, faults
from lab.field.steps import expect_no_outage, runs_ha


def outlast(run: Run) -> None:
    run.sleep(run.settings.loop_wait + run.settings.retry_timeout + 1)


@experiment()
def etcd_drops_lease(run: Run) -> None:
    """Compacts etcd's history, and revokes the leader's live lease."""
    run.inject(faults.Compact())
    run.inject(faults.RevokeLease("leader"))
    outlast(run)
    expect_no_outage(run)


@experiment()
def etcd_out_of_space(run: Run) -> None:
    """etcd raises NOSPACE, and refuses every write."""
    run.inject(faults.FullQuota())
    outlast(run)
    if runs_ha(run):
        failover = run.cluster.ha(run.leader, "doctor")["failover"]
        run.expect("ha doctor says that no failover is possible", not failover["possible"])
    expect_no_outage(run)


@experiment(stand={"tls": True})
def etcd_token_expires(run: Run) -> None:
    """Sets the agents' etcd password again, which voids their tokens."""
    again = f"echo {run.cluster.password} | etcdctl user passwd root --interactive=false"
    run.inject(faults.Script("client", "tokens voided", again))
    run.sleep(run.settings.ttl + 2)
    expect_no_outage(run)
