"""A rewind cannot work

It is detected, and the node comes back with the same data as the others.
"""

from lab.api import Run, experiment, faults
from lab.field.steps import AS_POSTGRES, expect_failover, switch_over

# On a socket of its own, so that no client finds this primary.
PROMOTE_IN_SECRET = f"""
cd /; export PGHOST=/tmp
{AS_POSTGRES} pg_ctl start -l /tmp/secret.log -o "-h '' -k /tmp -c primary_conninfo=''"
{AS_POSTGRES} pg_ctl promote
psql -c 'INSERT INTO lab_writes VALUES (-1)'
{AS_POSTGRES} pg_ctl stop
"""


def expect_whole(run: Run) -> None:
    run.finish(check_replicas=True)
    run.expect_safe()


def fork_leader(run: Run) -> None:
    """Its probe commits without a standby, so the WAL has a tail."""
    cut = run.inject(faults.Partition("leader"))
    run.inject(faults.KillProcess(cut.target, "agent+postgres"))


@experiment()
def rewind_without_wal(run: Run) -> None:
    """The old primary's WAL is gone when it returns."""
    fork_leader(run)
    run.inject(faults.Script(run.first_leader, "WAL deleted", "rm $PGDATA/pg_wal/0000*"))
    expect_failover(run)
    expect_whole(run)


@experiment()
def rewind_at_once(run: Run) -> None:
    """The old primary returns as soon as another holds the key, before any checkpoint there."""
    fork_leader(run)
    run.wait(lambda: run.cluster.present.leader not in (None, run.first_leader), "Nobody led")
    expect_whole(run)


@experiment()
def same_timeline_twice(run: Run) -> None:
    """A standby is promoted by hand and written to. A switchover then takes the same timeline."""
    rogue, heir = run.standbys[:2]
    run.inject(faults.StopAgent(rogue))
    run.inject(faults.Script(rogue, "promoted by hand", PROMOTE_IN_SECRET))
    switch_over(run, heir)
    expect_failover(run)
    expect_whole(run)
