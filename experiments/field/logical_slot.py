"""A logical slot is lost at failover

From PostgreSQL 17 on, the consumer misses no change. Older versions refuse the slot, and say so.
"""

import re

from lab.api import Run, experiment, faults

SLOT = {"type": "logical", "database": "postgres", "plugin": "test_decoding"}
COPIES = "SELECT count(*) FROM pg_replication_slots WHERE slot_name = 'changes' AND NOT temporary"


def consume(run: Run) -> set[int]:
    """The ids that pg_recvlogical gets from the leader, up to its present position."""
    leader = run.cluster[run.leader]
    end = leader.sql("SELECT pg_current_wal_lsn()")
    source = ["-h", "/run/postgresql", "-d", "postgres", "-S", "changes"]
    text = leader.run("pg_recvlogical", *source, "--start", "-E", end, "-f", "-", user="postgres")
    return set(map(int, re.findall(r"lab_writes: INSERT: id\[bigint\]:(\d+)", text)))


@experiment(
    settings={"slots": {"changes": SLOT}, "postgresql": {"parameters": {"wal_level": "logical"}}}
)
def logical_slot(run: Run) -> None:
    """Pauses a logical consumer, fails over, and resumes it. It misses nothing (PostgreSQL 17+)."""
    seen: set[int] = set()

    def synced() -> bool:
        run.cluster[run.leader].sql("SELECT pg_log_standby_snapshot()")
        seen.update(consume(run))
        return all(run.cluster[node].sql(COPIES) == "1" for node in run.standbys)

    run.wait(lambda: run.cluster[run.leader].sql(COPIES) == "1", "The slot was not created")
    created = run.now()
    run.wait(synced, "The standbys did not copy the slot")
    run.sleep(2)
    run.inject(faults.PowerOff("leader"))
    run.wait_for_new_leader()
    run.finish()
    seen |= consume(run)
    writes = [write for write in run.history.of("write") if write["t"] > created]
    acknowledged = [write["id"] for write in writes if write["outcome"] == "acknowledged"]
    missed = [number for number in acknowledged if number not in seen]
    run.expect("The consumer gets every acknowledged INSERT", not missed, f"{len(missed)} missed")
    run.expect_safe()
