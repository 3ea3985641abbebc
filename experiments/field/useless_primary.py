"""The primary is alive but useless

One handover to a healthy standby, and no ping-pong when the cause follows. A busy primary stays.
"""

from lab.api import Run, experiment, faults
from lab.field.steps import PROMPTLY_S, expect_failover, expect_outage_within

CRASH = "pkill -9 -f '^postgres: .*checkpointer'"
IS_PRIMARY = "psql -XAtc 'SELECT pg_is_in_recovery()' 2>/dev/null | grep -q f"
CRASH_LOOP = f"""
touch /run/lab/crashing
timeout 300 sh -c "while sleep 2; [ -e /run/lab/crashing ]; do {IS_PRIMARY} && {CRASH}; done" &
"""


def expect_one_handover(run: Run) -> None:
    changes = run.finish().leader_changes
    run.expect("The lead moves once", changes == 1, f"{changes} times")


def replace_primary(run: Run, fault: faults.Fault) -> None:
    run.inject(fault)
    expect_failover(run)
    run.sleep(run.settings.retry_timeout)
    expect_one_handover(run)
    expect_outage_within(run, run.settings.retry_timeout + PROMPTLY_S)


@experiment(stand={"small_disk": True})
def primary_disk_full(run: Run) -> None:
    """Fills the primary's volume. WAL is recycled, so PostgreSQL fails INSERTs but stays up."""
    replace_primary(run, faults.FullDisk("leader"))


@experiment()
def postmaster_stopped(run: Run) -> None:
    """SIGSTOP to the postmaster: old sessions work, and no new one gets in."""
    replace_primary(run, faults.FreezeProcess(process="postmaster"))


@experiment()
def postgres_stopped(run: Run) -> None:
    """SIGSTOP to all of PostgreSQL."""
    replace_primary(run, faults.FreezeProcess(process="postgres"))


@experiment()
def crash_follows_primary(run: Run) -> None:
    """Whichever node is the primary crashes every 2 s, as from a query that clients retry."""
    everywhere = ",".join(run.cluster.nodes)
    run.inject(faults.Script(everywhere, "crash loop", CRASH_LOOP, heals="rm /run/lab/crashing"))
    run.sleep(15)
    expect_one_handover(run)
    run.expect_safe()


@experiment(pgbench=True, settings={"postgresql": {"parameters": {"max_connections": 40}}})
def primary_merely_busy(run: Run) -> None:
    """Heavy pgbench, busy processors, and every connection taken."""
    run.pgbench(clients=8)
    run.inject(faults.Busy("leader", processes=4))
    fill = "for _ in $(seq 40); do psql -c 'SELECT pg_sleep(120)' &>/dev/null & done"
    full = "psql -c '' 2>&1 | grep -q 'too many clients'"
    run.inject(faults.Script("leader", "connections taken", fill, full, "pkill -INT psql"))
    run.sleep(3 * run.settings.retry_timeout)
    run.expect_undisturbed()
