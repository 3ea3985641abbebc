"""The promotion hangs

It is bounded, and `/primary` answers 200 only once the node is writable.
"""

from lab.api import Run, experiment, faults
from lab.field.steps import PROMPTLY_S, expect_failover, expect_outage_within

PAUSED = "SELECT pg_get_wal_replay_pause_state() = 'paused'"
READ = "psql -c 'BEGIN; TABLE held; SELECT pg_sleep(100)' &>/dev/null &"
READS = "psql -XAtc 'SELECT wait_event FROM pg_stat_activity' | grep -q PgSleep"
RESTORE = "[ -e /run/lab/hang ] && sleep 100; false"


def lose_primary(run: Run) -> None:
    old = run.leader
    run.workloads.client("client", "health")
    run.sleep(1)
    run.mark("start")
    run.inject(faults.StopAgent(old))
    expect_failover(run)
    expect_outage_within(run, run.settings.retry_timeout + PROMPTLY_S)
    passed = [h for h in run.history.of("health") if h["status"] == 200 and h["node"] != old]
    honest = passed and not any(check["in_recovery"] for check in passed)
    run.expect("/primary answers 200 only out of recovery", honest)


@experiment()
def replay_paused(run: Run) -> None:
    """Replay is paused on every standby when the primary goes."""
    standbys = ",".join(run.standbys)
    pause = "SELECT pg_wal_replay_pause()"
    resume = "SELECT pg_wal_replay_resume() WHERE pg_is_in_recovery()"
    run.inject(faults.Sql(standbys, "replay paused", pause, PAUSED, resume))
    lose_primary(run)


@experiment(settings={"postgresql": {"parameters": {"max_standby_streaming_delay": -1}}})
def replay_blocked(run: Run) -> None:
    """A long query blocks replay on every standby."""
    leader = run.cluster[run.leader]
    leader.sql("CREATE TABLE held ()")
    run.cluster.wait_replayed()
    run.inject(faults.Script(",".join(run.standbys), "query", READ, READS, "pkill -INT psql || :"))
    leader.sql("DROP TABLE held")
    lose_primary(run)


@experiment(settings={"postgresql": {"recovery_conf": {"restore_command": RESTORE}}})
def restore_command_hangs(run: Run) -> None:
    """`restore_command` sleeps on every standby."""
    wake = "rm /run/lab/hang; pkill -xf 'sleep 100' || :"
    run.inject(faults.Script(",".join(run.standbys), "hang", "touch /run/lab/hang", heals=wake))
    lose_primary(run)
