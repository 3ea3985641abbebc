from lab.api import Run, experiment, faults
from lab.published import expect_timely_demotion


@experiment(settings={"failsafe_mode": False}, published={"demote": "22.2 s"})
def etcd_quorum_loss(run: Run) -> None:
    """Kills two of three etcd members without failsafe mode. The healthy leader demotes itself."""
    leader = run.leader
    agent = run.cluster.agent_of(leader)
    run.at_phase(0.5)
    run.inject(faults.QuorumLoss())
    cut = run.now()
    run.wait_for_demotion(leader)
    run.sleep(cut + run.settings.ttl + 2 - run.now())
    promoted = {p["node"] for p in run.history.of("probe") if p["outcome"] == "acknowledged"}
    run.expect("Nobody is promoted while etcd is down", promoted == {leader})

    expect_timely_demotion(run, run.finish(), agent)
    run.expect_safe()
