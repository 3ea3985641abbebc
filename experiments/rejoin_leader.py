from lab.api import Run, experiment, faults
from lab.published import expect_one_writer


@experiment(
    pgbench=True,
    published={"divergence_bytes_after_recovery": "16,631,728", "rejoin": "3.0 s"},
)
def rejoin_leader(run: Run) -> None:
    """Starts a killed leader again after the failover. It comes back as a standby, not cloned."""
    old = run.leader
    before = run.cluster.data_identity(old)
    run.pgbench(clients=4)
    run.at_phase(8.3)
    run.inject(faults.Kill("leader"))
    run.wait_for_new_leader()
    run.stop_timing()
    run.measure_divergence()

    figures = run.finish(check_replicas=True)
    run.expect_between("The old leader streams again", figures.rejoin)
    run.expect("It keeps its data directory", run.cluster.data_identity(old) == before)
    alike = {event["value"] for event in run.history.of("digest")}
    run.expect("It ends with the same rows as the others", len(alike) == 1)
    expect_one_writer(run)
