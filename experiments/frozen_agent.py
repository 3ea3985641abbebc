from lab.api import Run, experiment, faults
from lab.published import expect_one_writer, expect_timely_demotion, expect_timely_failover


@experiment()
def frozen_agent(run: Run) -> None:
    """Stops the leader's agent with SIGSTOP and leaves its PostgreSQL running."""
    agent = run.cluster.agent_of(run.leader)
    run.at_phase()
    run.inject(faults.FreezeProcess("leader", process="agent"))
    run.wait_for_new_leader()
    run.sleep(2)

    figures = run.finish()
    if agent == "ha":
        expect_timely_failover(run, figures)
        expect_timely_demotion(run, figures, "the guard")
        expect_one_writer(run)
    else:
        # No upper bound: while WAL still flows, each standby may see the other ahead and wait.
        text = "No new leader appears before the key expires"
        run.expect_between(text, figures.failover_from_renewal, run.settings.ttl)
        run.expect_between("Patroni has two writers, and the lab sees it", figures.overlap, 1)
        run.expect("The verdict is unsafe", run.verdict.safety == "unsafe")
