"""A blip of etcd demotes a healthy primary

No outage.
"""

from lab.api import Run, experiment, faults
from lab.field.steps import expect_no_outage


@experiment()
def etcd_blips(run: Run) -> None:
    """Refuses, then drops, all the nodes' traffic to etcd for 1, 8 and 60 s."""
    for refuse in (True, False):
        for seconds in (1, 8, 60):
            run.inject(faults.Partition(",".join(run.cluster.nodes), "etcd", refuse=refuse))
            run.sleep(seconds)
            run.settle()
            run.sleep(run.settings.loop_wait)
    expect_no_outage(run)


@experiment()
def etcd_member_sick(run: Run) -> None:
    """Freezes etcd's leader; then cuts its next one from the other members only."""
    for fault in (faults.Freeze("etcd-leader"), faults.Partition("etcd-leader", "etcd", port=2380)):
        run.inject(fault)
        run.sleep(run.settings.loop_wait + 2 * run.settings.retry_timeout)
        run.settle()
    expect_no_outage(run)
