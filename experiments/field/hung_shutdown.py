"""The shutdown hangs

It is bounded: the lock moves once writes are impossible and the WAL is delivered.
"""

from lab.api import Run, experiment, faults
from lab.field.steps import PROMPTLY_S, expect_failover, expect_outage_within, switch_over

ARCHIVE = {"archive_mode": "on", "archive_command": "while [ -e /run/lab/hang ]; do sleep 1; done"}
CONSUME = """
pg_recvlogical -d postgres -S stopped --create-slot -P test_decoding
pg_recvlogical -d postgres -S stopped --start -n -f /dev/null &>/dev/null &
sleep 1; kill -STOP $!
"""


def switch_over_despite(run: Run, fault: faults.Fault) -> None:
    run.inject(fault)
    run.mark("start")
    switch_over(run, run.standbys[0])
    expect_failover(run)
    expect_outage_within(run, run.settings.retry_timeout + PROMPTLY_S)


@experiment(settings={"postgresql": {"parameters": ARCHIVE}})
def archiver_hangs(run: Run) -> None:
    """Switches over while `archive_command` sleeps."""
    hang = "touch /run/lab/hang; psql -c 'SELECT pg_switch_wal()'"
    hangs = "pgrep -f 'archiver archiving'"
    switch_over_despite(run, faults.Script("leader", "hang", hang, hangs, "rm /run/lab/hang"))


@experiment(settings={"postgresql": {"parameters": {"wal_level": "logical"}}})
def consumer_stopped(run: Run) -> None:
    """Switches over while a logical consumer stands still."""
    holds = "psql -XAtc 'SELECT application_name FROM pg_stat_replication' | grep pg_recvlogical"
    end = "pkill -9 pg_recvlogical"
    switch_over_despite(run, faults.Script("leader", "consumer stopped", CONSUME, holds, end))
