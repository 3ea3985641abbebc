"""A commit's wait is cancelled

PostgreSQL's own hole: the commit ends with a warning and can be lost. The lab counts it apart.
"""

from lab.api import Run, experiment, faults
from lab.field.steps import expect_failover

CANCEL = """
SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'
  AND client_addr = '127.0.0.1' AND query_start < now() - interval '0.1 s' \\watch 0.05
"""


@experiment()
def commit_cancelled(run: Run) -> None:
    """Cuts the primary off, and cancels the local INSERTs that wait there for a standby."""
    run.insert_inside(run.leader)
    cancel = f'timeout 60 psql <<"SQL" &>/dev/null &\n{CANCEL}\nSQL'
    run.inject(faults.Script("leader", "waits cancelled", cancel, "pgrep -x psql"))
    run.sleep(1)
    run.mark("start")
    run.inject(faults.Partition("leader"))
    expect_failover(run)
    lost = run.finish().lost_with_warning
    run.expect("Commits that had a warning are lost, and counted apart", lost, f"{lost} of them")
    run.expect_safe()
