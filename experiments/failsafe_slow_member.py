from lab.api import Run, experiment, faults


@experiment(settings={"failsafe_mode": True}, stand={"nodes": 3})
def failsafe_slow_member(run: Run) -> None:
    """With etcd down, delays one member's replies: 1 s is borne, 5 s demotes the primary."""
    leader, (slow, slower) = run.leader, run.standbys
    run.inject(faults.Delay(slow, seconds=1))
    run.inject(faults.QuorumLoss())
    run.sleep(run.settings.ttl + 2)
    run.expect("With replies 1 s late, the primary outlasts ttl", run.takes_writes(leader))

    run.mark("start")
    run.inject(faults.Delay(slower, seconds=5))  # changing the first would reset a call under way
    run.wait_for_demotion(leader)
    writers = {p["node"] for p in run.history.of("probe") if p["outcome"] == "acknowledged"}
    run.expect("No replica promotes", writers == {leader})

    figures = run.finish()
    run.expect_between("With replies 5 s late, it demotes", figures.demote, 2, run.settings.ttl)
    run.expect_safe()
