"""A replica looks healthy but is not streaming

It is seen within seconds, taken out of `/replica` and the voters, and repaired.
"""

from lab.api import Run, experiment, faults
from lab.field.steps import PROMPTLY_S, expect_no_outage

LITTLE_WAL = {"wal_keep_size": "16MB", "max_slot_wal_keep_size": "16MB"}
SWITCH = "SELECT pg_switch_wal() FROM pg_logical_emit_message(false, '', '')"


def expect_noticed(run: Run, node: str) -> None:
    def noticed() -> bool:
        present = run.cluster.present
        in_use = node in present.voters or run.cluster.rest(node, "GET", "/replica")[0] == 200
        return present.role(node) == "streaming" or not in_use

    with run.expecting("It streams again, or is neither a voter nor in /replica"):
        run.wait(noticed, f"{node} was not taken out", run.settings.retry_timeout + PROMPTLY_S)


@experiment()
def conninfo_lost(run: Run) -> None:
    """ALTER SYSTEM empties a standby's `primary_conninfo`."""
    node = run.standbys[0]
    empty = "ALTER SYSTEM SET primary_conninfo = ''\nSELECT pg_reload_conf()"
    receiver = run.cluster[node].sql("SELECT pid FROM pg_stat_wal_receiver")
    ended = f"SELECT count(*) = 0 FROM pg_stat_wal_receiver WHERE pid = {receiver}"
    run.inject(faults.Sql(node, "primary_conninfo lost", empty, ended))
    expect_noticed(run, node)
    expect_no_outage(run)


@experiment(settings={"postgresql": {"parameters": LITTLE_WAL}})
def wal_recycled(run: Run) -> None:
    """A standby is cut from replication until its slot is invalidated and its WAL is recycled."""
    node = run.standbys[0]
    run.inject(faults.Partition(node, peers="nodes", port=5432, refuse=True))
    run.sleep(1)
    expect_noticed(run, node)
    leader = run.cluster[run.leader]
    needed = leader.sql("SELECT pg_walfile_name(pg_current_wal_lsn())")
    for _ in range(4):
        leader.sql(SWITCH)
    now = leader.sql("SELECT pg_current_wal_lsn()")
    past = f"SELECT bool_and(flush_lsn > '{now}') FROM pg_stat_replication"
    run.wait(lambda: leader.sql(past) == "t", "The other standbys, who must keep their WAL, lag")
    gone = f"SELECT count(*) = 0 FROM pg_ls_waldir() WHERE name = '{needed}'"
    run.inject(faults.Sql("leader", "WAL recycled", "CHECKPOINT\nCHECKPOINT", gone))
    with run.expecting("It is repaired"):
        run.settle(60)
    expect_no_outage(run)
