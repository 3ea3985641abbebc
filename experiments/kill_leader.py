from lab.api import Run, experiment, faults
from lab.published import expect_one_writer, expect_timely_failover


@experiment(
    pgbench=True,
    published={
        "fault_phase": "8.3 s",
        "failover_latency": "24.0 s",
        "failover_from_renewal": "32.4 s",
        "final_timeline": "2",
    },
)
def kill_leader(run: Run) -> None:
    """Kills the leader's container under pgbench. One standby takes over, the other follows."""
    timeline = run.cluster.present.roles[run.leader]["timeline"]
    run.pgbench(clients=4)
    run.at_phase(8.3)
    run.inject(faults.Kill("leader"))
    winner = run.wait_for_new_leader()
    for loser in set(run.cluster.nodes) - {winner, run.first_leader}:

        def follows(node: str = loser) -> bool:
            seen = run.cluster.present.roles[node]
            return (seen["role"], seen["timeline"]) == ("streaming", timeline + 1)

        run.wait(follows, f"{loser} did not follow {winner}")

    figures = run.finish()
    expect_timely_failover(run, figures)
    run.expect("The cluster moves on by one timeline", figures.final_timeline == timeline + 1)
    expect_one_writer(run)
