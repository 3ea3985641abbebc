"""etcd loses its data

The rightful primary keeps or regains the lead. A stale node never wins, and an empty one
overwrites nobody.
"""

from lab.api import Run, experiment, faults
from lab.faults.process import START_AGENT
from lab.field.steps import expect_failover, switch_over


@experiment()
def etcd_wiped(run: Run) -> None:
    """Deletes the keys under a running cluster."""
    run.inject(faults.Wipe())
    run.sleep(run.settings.loop_wait + run.settings.retry_timeout)
    run.expect("The primary keeps the lead", run.finish().leader_changes == 0)
    run.expect_safe()


@experiment()
def etcd_restored(run: Run) -> None:
    """Restores a snapshot from before a switchover, under a running cluster."""
    restore = faults.Restore.saved(run.cluster)
    switch_over(run, run.standbys[0])
    expect_failover(run)
    run.settle()
    run.mark("start")
    run.inject(restore)
    run.sleep(run.settings.ttl + 5)
    run.expect_safe()


@experiment(settings={"synchronous_mode_strict": False})
def etcd_wiped_while_stopped(run: Run) -> None:
    """Deletes the keys of a stopped cluster. A stale node starts first, then an empty one."""
    primary, (stale, empty) = run.leader, run.standbys[:2]
    stale_stopped = run.inject(faults.StopAgent(stale))
    run.inject(faults.StopAgent(",".join(run.standbys[1:])))
    run.inject(faults.Script(empty, "data deleted", "rm -rf $PGDATA*"))
    run.wait_for_writes()
    run.inject(faults.StopAgent(primary))
    run.inject(faults.Wipe())
    run.heal(stale_stopped)
    run.sleep(2)
    run.cluster[empty].shell(START_AGENT)
    run.sleep(2 * run.settings.retry_timeout + 2)
    run.expect("Neither of them leads", run.cluster.present.leader is None)
    run.expect_safe()
