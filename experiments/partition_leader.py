from lab.api import IdSet, Run, experiment, faults
from lab.field.steps import expect_salvaged
from lab.published import expect_one_writer, expect_timely_demotion, expect_timely_failover


@experiment(
    published={
        "fault_phase": "9.0 s",
        "demote": "9.3 s",
        "demote_from_renewal": "18.4 s",
        "failover_from_renewal": "32.2 s",
        "no_primary": "13.8 s",
        "overlap": "none",
        "lost_inside": "17",
        "divergence_bytes_before_recovery": "1,912",
        "rejoin": "4.6 s",
    },
)
def partition_leader(run: Run) -> None:
    """Disconnects the leader while a client inside its container keeps inserting."""
    old = run.leader
    agent = run.cluster.agent_of(old)
    run.insert_inside(old)
    run.sleep(1)
    held = {standby: run.snapshot(standby) for standby in run.standbys}
    run.at_phase(9.0)
    run.inject(faults.Disconnect(old))
    cut = run.now()
    run.wait_for_demotion(old)
    new = run.wait_for_new_leader()
    run.stop_timing()
    run.measure_divergence()

    figures = run.finish()
    expect_timely_demotion(run, figures, agent)
    expect_timely_failover(run, figures)
    kept = IdSet(run.history.of("final")[0]["ids"])
    had = [number for first, last in held[new] for number in range(first, last + 1)]
    run.expect("Nothing that the new leader had is lost", had and all(n in kept for n in had))
    late = [
        write["id"]
        for write in run.history.of("write")
        if write["t"] > cut and write["node"] == old and write["outcome"] == "acknowledged"
    ]
    if run.settings.synchronous:
        run.expect("The cut-off leader acknowledges nothing", not late, f"{len(late)} INSERTs")
    else:
        all_lost = late and not any(number in kept for number in late)
        run.expect("Every INSERT acknowledged after the cut is lost", all_lost, f"{len(late)}")
        if agent == "ha":
            expect_salvaged(run, old)
    expect_one_writer(run)
