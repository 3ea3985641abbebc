from lab.api import Run, experiment, faults

OLDEST_SLOT = "SELECT min(restart_lsn) - '0/0' FROM pg_replication_slots"


@experiment(settings={"failsafe_mode": True})
def failsafe_quorum_loss(run: Run) -> None:
    """Kills two of three etcd members in failsafe mode. The primary outlasts its lease."""
    cluster, leader = run.cluster, run.leader
    run.at_phase()
    run.inject(faults.QuorumLoss())
    run.sleep(1)
    written = int(cluster[leader].sql("SELECT pg_current_wal_lsn() - '0/0'"))
    run.sleep(run.settings.ttl + 2)

    run.expect("The primary still takes writes after ttl", run.takes_writes(leader))
    member = cluster.present.json(f"members/{leader}")
    call = {"name": leader, "conn_url": member["conn_url"], "api_url": member["api_url"]}
    run.expect(
        "The primary refuses a call", cluster.rest(leader, "POST", "/failsafe", call)[0] == 500
    )
    for standby in run.standbys:
        answer = cluster.rest(standby, "POST", "/failsafe", call)
        run.expect(f"{standby} accepts a call", answer == (200, "Accepted"), str(answer))
        oldest = int(cluster[standby].sql(OLDEST_SLOT))
        run.expect(f"The slots on {standby} keep advancing", oldest > written)
    run.expect_undisturbed()
